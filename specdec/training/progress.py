"""How far a long job is."""

import dataclasses
import time
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Progress:
    """Steps or prompts done. `seconds_left` is None until there is a pace to go by."""

    done: int
    total: int
    seconds_left: float | None
    metrics: dict[str, float]


Reporter = Callable[[Progress], object]


class Timer:
    """Takes the pace from the first report on, which leaves out compilation and resumed work."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._first: tuple[int, float] | None = None

    def at(self, done: int, metrics: dict[str, float]) -> Progress:
        if self._first is None:
            self._first = done, time.monotonic()
            return Progress(done, self._total, None, metrics)
        pace = (time.monotonic() - self._first[1]) / (done - self._first[0])
        return Progress(done, self._total, pace * (self._total - done), metrics)
