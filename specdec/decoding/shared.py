"""The host's side of a drafter's shared state: which scope has which, and how long it lasts."""

import itertools
import secrets
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from specdec.contracts import Drafter, Model, State, TextCodec
from specdec.errors import SpecdecError

UNHEARD = -1
"""The scope of the rows that a drafter must learn nothing from."""
_MOST_SCOPES = 4096
_NUMBERS = 1 << 31


class SharedState:
    """Keeps what a drafter learns from one call to the next. It changes only the speed.

    Pass it as `shared=` to `generate`, `stream` or an `Engine`, to one of them at a time.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held while a program has taken a state."""
        self.drafter: Drafter | None = None
        self.tokenizer: TextCodec | None = None
        self.vocab_size = 0
        """These three are those of the latest call."""
        self._layout: Any = None
        self._states: dict[int, State] = {}
        self._numbers: dict[Hashable, int] = {}
        """Both have the least recently used first."""
        # Whoever knew another scope's number could work out which entries of a table it evicts.
        self._counter, self._factor = itertools.count(1), secrets.randbits(31) | 1

    def bind(self, target: Model, drafter: Drafter, layout: Any) -> None:
        """Refuses a drafter whose state has another `layout`, and a target with other tokens."""
        old, new = self.tokenizer, target.info.tokenizer
        has_same_tokens = self.vocab_size == target.vocab_size and (
            old is new or (old and new and old.fingerprint == new.fingerprint)
        )
        if self._layout is not None and not (has_same_tokens and layout == self._layout):
            raise SpecdecError(
                "This SharedState was filled with another kind of drafter, another tokenizer or "
                "another mesh. Make a new one."
            )
        self.drafter, self.tokenizer, self.vocab_size = drafter, new, target.vocab_size
        self._layout = layout

    def number_of(self, scope: Hashable) -> int:
        """Its entry in `Context.scopes`. The default scope has 0."""
        if scope is None:
            return 0
        with self.lock:
            number = self._numbers[scope] = self._numbers.pop(scope, 0) or self.new_number()
            if len(self._numbers) > _MOST_SCOPES:
                del self._numbers[next(iter(self._numbers))]
        return number

    def new_number(self) -> int:
        return next(self._counter) * self._factor % _NUMBERS

    def take(self, key: int, most: int, make: Callable[[], State]) -> State:
        """Removes a state, or makes one. With it, there are at most `most`."""
        state = self._states.pop(key, None)
        while len(self._states) >= most:
            del self._states[next(iter(self._states))]
        return make() if state is None else state

    def put(self, key: int, state: State) -> None:
        self._states[key] = state

    def copy_of(self, scope: Hashable) -> tuple[State, int]:
        """On the host: the state that the scope's rows see, if any, and their number."""
        with self.lock:
            if (number := 0 if scope is None else self._numbers.get(scope)) is None:
                raise SpecdecError(f"Nothing has been learnt in the scope {scope!r:.60}.")
            state = self._states.get(number, self._states.get(0))
            return jax.tree.map(np.array, state), number
