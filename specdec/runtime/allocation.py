"""Gives sequences their pages, in the pool of one shard or another, and caches their texts.

With recurrent layers or sliding windows, a state cannot be cut back. Reuse then starts only where
one was saved: at the end of a cached text, at the last whole page before the end of a prompt, and
at the page where two prompts were seen to part.
"""

import collections
from collections.abc import Collection, Iterable
from typing import Any

from specdec.ops.pages import PAGE
from specdec.prompting import inputs
from specdec.runtime.batch import Batch
from specdec.runtime.pages import FEWEST_TOKENS, Pages, Prefix, shared_length
from specdec.runtime.sequence import Sequence
from specdec.runtime.turns import Prefill


class Allocation:
    """A pool for each shard of a mesh's `data` axis, and so just one without a mesh."""

    def __init__(self, batch: Batch, prefix_bytes: int | None) -> None:
        self._memory, limit = batch.memory, prefix_bytes and prefix_bytes // batch.shards
        public = inputs.template_start(batch.decoder.target)
        self.pools = [Pages(batch.memory, limit, public) for _ in range(batch.shards)]

    def place(
        self,
        sequence: Sequence,
        tokens: int,
        entry: Prefill,
        shards: Collection[int],
        active: Iterable[Sequence],
    ) -> bool:
        """Adds it to `entry` with room for `tokens`, where most is cached or fewest rows run."""
        counts = collections.Counter(other.shard for other in active)
        choices = [(*self._find(sequence, shard), shard) for shard in shards]
        for prefix, length, shard in sorted(choices, key=lambda x: (-x[1], counts[x[2]])):
            if prefix and entry.prefix:
                return False
            # The page of the last reused token is copied, since the row will write to it.
            whole = max(length - 1, 0) // PAGE if self._memory.pools else 0
            shared, pool = prefix.pages[:whole] if prefix else [], self.pools[shard]
            pool.touch(prefix)
            # With a page left for each running row, it is not preempted at once.
            headroom = counts[shard] * (tokens < sequence.size and bool(self._memory.pools))
            pages = pool.hold(shared, self._memory.pages_for(tokens) - whole, headroom)
            if pages is None:
                continue
            if prefix:
                copy = (prefix.pages[whole], pages[whole]) if pages else (0, 0)
                entry.prefix, entry.reuse[shard] = prefix, (length, *copy)
            sequence.shard, sequence.pages, entry.sequences[shard] = shard, pages, sequence
            if not sequence.tokens:
                sequence.reused_tokens = length
            return True
        return False

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Gives it room for a text of that length, if the pool has it."""
        missing = max(self._memory.pages_for(tokens) - len(sequence.pages), 0)
        pages = self.pools[sequence.shard].hold([], missing)
        sequence.pages += pages or []
        return pages is not None

    def release(self, sequence: Sequence) -> None:
        self.pools[sequence.shard].release(sequence.pages)
        sequence.pages = []

    def can_cache(self, sequence: Sequence) -> bool:
        is_sound = sequence.may_reuse and sequence.error is None
        return is_sound and self.pools[0].caches and sequence.text_length > FEWEST_TOKENS

    def cache(self, sequence: Sequence, length: int, snapshot: Any) -> None:
        pool = self.pools[sequence.shard]
        pool.add(sequence.key, sequence.text[:length], sequence.pages, snapshot)

    def gain(self, sequence: Sequence, other: Sequence) -> int:
        """How many more of its tokens it could reuse if the other's text were cached."""
        is_allowed = sequence.may_reuse and sequence.key == other.key
        if not (is_allowed and self.can_cache(other)):
            return 0
        usable = self.pools[other.shard].usable(other.text[:-1], sequence.text[:-1])
        return usable and usable - self._find(sequence, other.shard)[1]

    def marks(self, sequence: Sequence, waiting: Iterable[Sequence], is_open: bool) -> set[int]:
        """Where to cache a target that cannot be rewound: where other texts fork off."""
        if self._memory.rewinds or not self.can_cache(sequence):
            return set()
        key, text = sequence.key, sequence.text[:-1]
        others: list[Any] = [x.text for x in waiting if x.key == key]
        others += [x.tokens for x in self.pools[sequence.shard].prefixes if x.key == key]
        forks = [length for other in others if (length := shared_length(text, other)) < len(text)]
        # A chat template may end a prompt with a few tokens that the next turn lacks.
        ending = (len(text) - FEWEST_TOKENS) * is_open
        return {length - length % PAGE for length in (max(forks, default=0), ending)}

    def _find(self, sequence: Sequence, shard: int) -> tuple[Prefix | None, int]:
        if not sequence.may_reuse:
            return None, 0
        return self.pools[shard].find(sequence.key, sequence.text)
