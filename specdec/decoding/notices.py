"""Tells a waiting user what is going on, through the logger "specdec"."""

import logging
import sys
import time

LOGGER = logging.getLogger("specdec")
_FIRST_SECONDS, _LATER_SECONDS = 2.0, 10.0


def say(message: str) -> None:
    """Python prints a warning without any set-up, so that is the level if someone is watching."""
    is_terminal = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()
    is_watched = is_terminal or "ipykernel" in sys.modules
    LOGGER.log(logging.WARNING if is_watched else logging.INFO, message)


class Tally:
    """Counts answered prompts, and says so now and then."""

    def __init__(self, total: int | None = None) -> None:
        self.done, self._total = 0, total
        self._due = time.monotonic() + _FIRST_SECONDS

    def add(self, count: int) -> None:
        self.done += count
        if time.monotonic() >= self._due and self.done != self._total:
            self._due = time.monotonic() + _LATER_SECONDS
            say(f"Prompts answered: {self.done:,}{f' of {self._total:,}' if self._total else ''}.")
