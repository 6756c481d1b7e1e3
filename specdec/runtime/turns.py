"""Prefill in short turns, so that running rows get rounds in between and Ctrl-C is heard."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from specdec.contracts import Drafter, State
from specdec.decoding.loop import Decoder
from specdec.decoding.prefill import chunk_size
from specdec.runtime.batch import Batch
from specdec.runtime.pages import Prefix
from specdec.runtime.sequence import Sequence

_GROWTH = 16
_FEWEST_TOKENS = 32
"""In one pass of the native kernels. With fewer, reading the weights takes longer than the sums."""
_LARGE_BYTES = 8 << 30
"""Such weights may be paged in from disk for every pass, so they read whole chunks."""


class Pace:
    """How much work fills `seconds`, in multiples of `unit`. Sizes never change the output."""

    def __init__(self, unit: int, seconds: float | None) -> None:
        """Several hosts cannot share a clock. Without `seconds`, the size stays at `unit`."""
        self.unit, self.size, self._seconds = unit, unit, seconds
        self.rate = 0.0
        """The latest work a second, if it is timed."""

    @classmethod
    def of_prefill(cls, decoder: Decoder, capacity: int, seconds: float | None) -> "Pace":
        weights = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(decoder.target))
        is_flexible = decoder.target.skips_dead_tokens and weights < _LARGE_BYTES
        return cls(_FEWEST_TOKENS if is_flexible and seconds else chunk_size(capacity), seconds)

    def aim(self, seconds: float) -> None:
        """Changes the time to fill, if there is one."""
        if self._seconds and seconds != self._seconds:
            self._resize(self.size * seconds / self._seconds)
            self._seconds = seconds

    def note(self, work: int, began: float) -> None:
        elapsed = max(time.perf_counter() - began, 1e-9)
        self.rate = work / elapsed if self._seconds else 0.0
        # A short remainder says little about the speed.
        if self._seconds and (2 * work >= self.size or elapsed > self._seconds):
            self._resize(self.rate * self._seconds)

    def _resize(self, size: float) -> None:
        self.size = max(int(min(size, _GROWTH * self.size, 1 << 16)) // self.unit, 1) * self.unit


class Prefill:
    """Takes sequences from their cached prefix to a narrow state, at most one in each shard."""

    def __init__(self) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.prefix: Prefix | None = None
        self.reuse: dict[int, tuple[int, int, int]] = {}
        """By shard: the tokens that `prefix` saves, and the page to copy from and to."""
        self.marks: list[tuple[int, int]] = []
        """The lengths and shards at which to cache a target that cannot be rewound."""
        self.left = 0
        """How many tokens the target has yet to read."""
        self.state: Any = None
        self.calls: Iterator[None] = iter(())

    def run(
        self,
        batch: Batch,
        pace: Pace,
        shared: Callable[[], State],
        joins: Callable[[], int],
        cache: Callable[[Sequence, int, Any], None],
    ) -> Iterator[None]:
        """Pauses before each long call. Any prompt runs, and so compiles, every program.

        Args:
            batch: What runs the programs.
            pace: The target's.
            shared: Gives the scope's shared state as it is now.
            joins: Gives the number of other rows that these will be decoded with.
            cache: Takes a sequence, a length and a snapshot, at each of `marks`.
        """
        rows, given = self.sequences, batch.form.pack(self.sequences, batch.shards)
        reuse = np.array([self.reuse.get(i, (0, 0, 0)) for i in range(batch.shards)], np.int32)
        earlier, drafted = self.prefix.snapshot if self.prefix else (None, None)
        # Before any other program, since nothing holds the page that is to be copied.
        state: Any = batch.begin(rows, given, earlier, reuse)
        self.prefix = earlier = None
        first = done = int(reuse[[*rows], 0].min())
        last = max(sequence.text_length for sequence in rows.values()) - 1
        for end, shard in [*sorted(self.marks), (last, None)]:
            for stop in _stops(done, end, lambda: pace.size):
                self.left = last - done
                yield
                began = time.perf_counter()
                state = batch.read(rows, given, state, stop)
                pace.note(stop - done, began)
                done = stop
            if shard is not None:
                cache(rows[shard], end, (batch.copied(state).cache, None))
        kept = (drafted, reuse[:, 0]) if jax.tree.leaves(drafted) else None
        state = batch.start(rows, given, state, shared(), kept)
        if type(batch.decoder.drafter).read_prompt is not Drafter.read_prompt:
            # A drafter is cheaper than its target. Its calls cannot be timed: it may skip some.
            size = max(2 * pace.size, chunk_size(batch.form.capacity))
            for stop in _stops(first if kept else 0, last, lambda: size):
                self.left = last - stop
                yield
                state = batch.read_prompt(rows, state, shared(), stop, joins())
        self.state = jax.block_until_ready(state)


def _stops(done: int, end: int, size: Callable[[], int]) -> Iterator[int]:
    """Rising positions up to `end`. A remainder that is not worth a pass joins the one before."""
    while (done := done + size()) + _FEWEST_TOKENS <= end:
        yield done
    yield end
