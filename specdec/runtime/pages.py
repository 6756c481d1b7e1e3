"""Which pages of a pool are in use, and the prefixes that stay in it."""

import collections
import dataclasses
import heapq
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from specdec.ops.pages import PAGE
from specdec.runtime.sizing import Memory

FEWEST_TOKENS = 8
"""A shorter prefix is prefilled again, which takes no longer than reusing it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """A text that the target has prefilled or written."""

    key: Hashable
    """Who may reuse it. See `Sequence.key`."""
    tokens: np.ndarray
    pages: list[int]
    snapshot: tuple[Any, Any]
    """What the target's cache and the drafter keep outside the pages."""


def shared_length(first: Any, second: Any) -> int:
    """How many leading tokens are equal."""
    size = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:size], second[:size]))
    return int(differences[0]) if len(differences) else size


class Pages:
    """One shard's pool. A page is free unless a sequence or a prefix holds it.

    Page 0 is never handed out: whatever a row writes beyond its own pages goes there.
    """

    def __init__(
        self, memory: Memory, prefix_bytes: int | None, public: Sequence[int] = ()
    ) -> None:
        """`public` is a start of texts that is nobody's secret."""
        self._memory, self._prefix_bytes, self._public = memory, prefix_bytes, np.array(public)
        # The lowest go first, so that no more memory is touched than was ever needed at once.
        self._free: list[int] = []
        self._untouched = 1
        self._held: collections.Counter[int] = collections.Counter()
        self._cached: collections.Counter[int] = collections.Counter()
        self.prefixes: list[Prefix] = []
        """The least recently used comes first."""

    @property
    def spare(self) -> int:
        """How many pages are free, or would be without the prefixes."""
        return self._memory.pages - len(self._held)

    @property
    def caches(self) -> bool:
        return self._memory.prefixes > 0 and self._prefix_bytes != 0

    def hold(self, shared: list[int], count: int, headroom: int = 0) -> list[int] | None:
        """The `shared` pages and `count` more, if that leaves `headroom`. Prefixes make way."""
        if count + headroom + sum(page not in self._held for page in shared) > self.spare:
            return None
        self._held.update(shared)
        return shared + [self._take() for _ in range(count)]

    def release(self, pages: Iterable[int]) -> None:
        self._let_go(pages, self._held)

    def find(self, key: Hashable, text: ArrayLike) -> tuple[Prefix | None, int]:
        """The prefix that saves the most of this text, and how many tokens that is."""
        wanted = np.asarray(text)[:-1]  # The last token is the first round's root.
        own = (prefix for prefix in reversed(self.prefixes) if prefix.key == key)
        found = ((prefix, self.usable(prefix.tokens, wanted)) for prefix in own)
        prefix, length = max(found, key=lambda pair: pair[1], default=(None, 0))
        return (prefix, length) if length else (None, 0)

    def usable(self, cached: Any, wanted: Any) -> int:
        """Whole pages, the whole text or its public start, so none is confirmed token by token."""
        length = shared_length(cached, wanted)
        if length == len(cached):
            return length * (length >= FEWEST_TOKENS)
        public = shared_length(self._public, wanted[:length])
        length = max(length - length % PAGE, public * (public >= FEWEST_TOKENS))
        return length * self._memory.rewinds

    def touch(self, prefix: Prefix | None) -> None:
        self.prefixes.sort(key=lambda each: each is prefix)

    def add(self, key: Hashable, tokens: ArrayLike, pages: list[int], snapshot: Any) -> None:
        """Caches a sequence's first tokens, in place of an equal prefix."""
        tokens = np.array(tokens, np.int32)
        prefix = Prefix(key, tokens, pages[: -(-len(tokens) // PAGE)], snapshot)
        for old in self.prefixes[:]:
            if old.key == key and np.array_equal(old.tokens, tokens):
                self._drop(old)
        self.prefixes.append(prefix)
        self._cached.update(prefix.pages)
        while self._is_over_budget():
            self._drop(self.prefixes[0])

    def clear(self) -> None:
        while self.prefixes:
            self._drop(self.prefixes[-1])

    def _is_over_budget(self) -> bool:
        memory, count = self._memory, len(self.prefixes)
        used = len(self._cached) * memory.page_bytes + count * memory.snapshot_bytes
        is_over_limit = self._prefix_bytes is not None and used > self._prefix_bytes
        return count > memory.prefixes or is_over_limit

    def _take(self) -> int:
        while not self._free:
            if self._untouched > self._memory.pages:
                # One whose pages are all held would free nothing.
                self._drop(next(x for x in self.prefixes if not self._held.keys() >= {*x.pages}))
            else:
                self._free.append(self._untouched)
                self._untouched += 1
        page = heapq.heappop(self._free)
        self._held[page] += 1
        return page

    def _drop(self, prefix: Prefix) -> None:
        self.prefixes.remove(prefix)
        self._let_go(prefix.pages, self._cached)

    def _let_go(self, pages: Iterable[int], counts: collections.Counter[int]) -> None:
        for page in pages:
            counts[page] -= 1
            if not counts[page]:
                del counts[page]
                if page not in self._held and page not in self._cached:
                    heapq.heappush(self._free, page)
