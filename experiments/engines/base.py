"""What every engine offers, and the clock that they share."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any

from specdec import clock

Settings = dict[str, Any]


class Answer:
    """Tokens as they arrive. Decoding is timed from the first arrival, so prefill is left out."""

    def __init__(self, limit: int, eos_ids: Sequence[int]) -> None:
        self.limit, self.eos_ids = limit, eos_ids
        self.tokens: list[int] = []
        self._watch = clock.Stopwatch()
        self._arrivals: list[tuple[float, int]] = []

    @property
    def finished(self) -> bool:
        return len(self.tokens) >= self.limit or bool({*self.tokens[-1:]} & {*self.eos_ids})

    @property
    def times_prefill(self) -> bool:
        """With one token there is nothing else to time, so no cache of the prompt may be kept."""
        return self.limit == 1

    def add(self, tokens: Iterable[int]) -> None:
        now = self._watch.seconds
        for token in tokens:
            if not self.finished:
                self.tokens.append(int(token))
        self._arrivals.append((now, len(self.tokens)))

    def figures(self) -> dict[str, Any]:
        (first, early), (last, count) = self._arrivals[0], self._arrivals[-1]
        return {
            "tokens": self.tokens,
            "timed_tokens": count - early,
            "decode_seconds": last - first,
            "first_token_seconds": first,
        }


class Engine(abc.ABC):
    def __init__(self, target: str, draft: str, context: int) -> None:
        self.target, self.draft, self.context = target, draft, context

    @abc.abstractmethod
    def prepare(self, settings: Settings, prompt: list[int], answer: Answer) -> None:
        """Loads, compiles and warms up whatever `decode` needs for these arguments."""

    @abc.abstractmethod
    def decode(self, settings: Settings, prompt: list[int], answer: Answer) -> None:
        """Decodes greedily until the answer is finished. Methods may share the prompt's prefill."""
