"""Keeps the caches of texts that have been read, so that later prompts can continue from them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specdec.contracts import Cache, Model, State
from specdec.decoding.prefill import Prefiller
from specdec.pytrees import tree_bytes
from specdec.storage import memory

_DEFAULT_BYTES = 2 << 30
_MOST_PREFIXES = 256
"""Every prompt is compared with all of them."""
FEWEST_TOKENS = 8
"""A shorter prefix is read again, which takes no longer than copying it."""
_MARGIN = FEWEST_TOKENS - 1
"""A chat template may end a prompt with a few tokens, such as an empty thought, that the next turn
lacks. So a cache that cannot be rewound is kept this far before the end."""


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """One row's caches at their full capacity. They are copied for each use."""

    tokens: np.ndarray
    """What the target's cache has committed."""
    capacity: int
    cache: Cache
    taps: tuple[jax.Array, ...]
    drafter: State

    @property
    def nbytes(self) -> int:
        return tree_bytes((self.cache, self.taps, self.drafter))


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a single prompt is read."""

    kept: "Prefixes"
    prefix: Prefix | None = None
    length: int = 0
    """How many tokens of `prefix` hold."""
    marks: tuple[int, ...] = ()
    """The rising lengths at which to keep a copy of a cache that cannot be rewound."""


def shared_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    """How many leading tokens are equal."""
    size = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:size], second[:size]))
    return int(differences[0]) if len(differences) else size


def default_bytes() -> int:
    available = memory.available_bytes()
    return _DEFAULT_BYTES if available is None else min(_DEFAULT_BYTES, available // 4)


def can_reuse(target: Model) -> bool:
    """A lossy model's cache can depend on how a token was read, and an encoder's on its source."""
    return target.exact and not target.has_encoder


class Prefixes:
    """Prefixes of at most `budget` bytes in all. The least recently used go first.

    It also holds one spare cache, to be donated for the next copy. On the CPU, a copy into fresh
    memory takes ten times as long.
    """

    def __init__(self, target: Model, budget: int) -> None:
        self._target, self.budget = target, budget if can_reuse(target) else 0
        self._kept: list[Prefix] = []
        self._spare: dict[int, Cache] = {}
        self._rewinding: dict[int, bool] = {}

    @property
    def nbytes(self) -> int:
        return sum(prefix.nbytes for prefix in self._kept)

    def find(self, prompt: Sequence[int], capacity: int) -> tuple[Prefix, int] | None:
        """The prefix that saves the most of this prompt, and how many tokens that is."""
        text = np.asarray(prompt[:-1])  # The last token is the first round's root.
        # Among equals the latest wins, so that the others age.
        found = [(prefix, self._usable(prefix, text, capacity)) for prefix in reversed(self._kept)]
        best = max(found, key=lambda pair: pair[1], default=None)
        return best if best and best[1] >= FEWEST_TOKENS else None

    def plan(
        self, prompt: Sequence[int], capacity: int, others: Iterable[Sequence[int]], is_open: bool
    ) -> Plan:
        """How to read a prompt, given those that wait and whether more may follow."""
        prefix, length = self.find(prompt, capacity) or (None, 0)
        self._kept.sort(key=lambda kept: kept is prefix)
        marks, last = list[int](), len(prompt) - 1
        if self.budget and not self._rewinds(capacity):
            texts: list[Any] = [*others, *(kept.tokens for kept in self._kept)]
            shared = [shared_length(prompt, text) for text in texts]
            fork = max((each for each in shared if each < last), default=0)
            for mark in sorted([fork, (last - _MARGIN) * is_open]):
                if mark >= max([length, *marks]) + FEWEST_TOKENS:
                    marks.append(mark)
        return Plan(self, prefix, length, tuple(marks))

    def lacks(self, tokens: np.ndarray, capacity: int) -> bool:
        """Whether a prefix of these tokens would add to what is kept."""
        is_known = any(self._usable(kept, tokens, capacity) == len(tokens) for kept in self._kept)
        return len(tokens) >= FEWEST_TOKENS and not is_known

    def add(self, prefix: Prefix) -> None:
        """Takes over the prefix's cache. Prefixes that it contains are dropped."""
        if prefix.nbytes > self.budget:
            self.recycle(prefix.cache, prefix.capacity)
            return
        for kept in self._kept[:]:
            if self._usable(prefix, kept.tokens, kept.capacity) == len(kept.tokens):
                self._drop(kept)
        while self.nbytes + prefix.nbytes > self.budget or len(self._kept) >= _MOST_PREFIXES:
            self._drop(self._kept[0])
        self._kept.append(prefix)

    def spare(self, prefiller: Prefiller, capacity: int) -> Cache:
        """A cache of one row whose contents mean nothing."""
        if capacity in self._spare:
            return self._spare.pop(capacity)
        return _blank(prefiller, capacity)

    def recycle(self, cache: Cache, capacity: int) -> None:
        """Takes over a cache of one row that is no longer needed."""
        self._spare = {capacity: cache}

    def clear(self) -> None:
        self._kept, self._spare = [], {}

    def _drop(self, prefix: Prefix) -> None:
        self._kept.remove(prefix)
        self.recycle(prefix.cache, prefix.capacity)

    def _usable(self, prefix: Prefix, text: np.ndarray, capacity: int) -> int:
        if prefix.capacity != capacity:
            return 0
        length = shared_length(prefix.tokens, text)
        return length if length == len(prefix.tokens) or self._rewinds(capacity) else 0

    def _rewinds(self, capacity: int) -> bool:
        """It goes by the capacity, since a sliding window's cache is a ring only in a large one."""
        if capacity not in self._rewinding:
            self._rewinding[capacity] = _rewound.eval_shape(self._target, capacity) is not None
        return self._rewinding[capacity]


# Unused weights are kept, so that the result lies where they do.
@jax.jit(static_argnums=1, keep_unused=True)
def _blank(prefiller: Prefiller, capacity: int) -> Cache:
    return prefiller.target.init_cache(1, capacity, prefiller.slots)


@jax.jit(static_argnums=1)
def _rewound(model: Model, capacity: int) -> Cache | None:
    """Under `jit` only so that each shape is traced once."""
    return model.rewind_cache(model.init_cache(1, capacity, 1), jnp.zeros(1, jnp.int32))
