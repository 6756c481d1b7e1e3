"""Copes with standard streams that are closed, full, or no longer read."""

import os
import sys
import threading
from typing import Any, TextIO

from specdec.errors import SpecdecError


def open_closed() -> None:
    """Puts the null device in the place of each closed stream.

    The next file to be opened would take that place, and receive what libraries print.
    """
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, os.O_RDWR)  # It gets the lowest free number.
    if sys.stderr is None:  # `print` would fall back to standard output.
        sys.stderr = open(os.devnull, "w", errors="backslashreplace")  # noqa: SIM115


def check_output() -> None:
    """Raises if standard output is closed, or cannot take what was printed to it."""
    if sys.stdout is None:
        raise SpecdecError("Standard output is closed. Leave it open, or send it to a file.")
    try:
        sys.stdout.flush()
    except OSError as error:
        _silence(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise
        raise SpecdecError(
            f"Cannot write to standard output: {error.strerror}. Free some space, or send it "
            "elsewhere."
        ) from error


def write_error(text: str) -> None:
    """Writes to standard error. Losing a note is no reason to stop the work."""
    try:
        sys.stderr.write(text)
        sys.stderr.flush()
    except OSError:
        _silence(sys.stderr)


class MainThreadOnly:
    """A stream that drops what other threads write.

    When a checkpoint does not fit, the threads of orbax and tensorstore print dozens of tracebacks,
    some past any hook or logger. The same failure reaches the main thread, which says it once.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        is_main = threading.get_ident() == threading.main_thread().ident
        return self._stream.write(text) if is_main else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _silence(stream: TextIO) -> None:
    """Python would complain again when it flushes the stream at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
