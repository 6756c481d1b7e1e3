"""Copes with standard streams that are closed, full, or no longer read."""

import os
import sys
import threading
from typing import Any, TextIO

from specdec.errors import SpecdecError
from specdec.io.escaping import for_terminal
from specdec.storage.atomic import SAVING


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


def note(message: str) -> None:
    """Tells the user something, without touching standard output."""
    write_error(f"{for_terminal(message)}\n")


class QuietOnFullDisk:
    """A stream that holds back what other threads write while a checkpoint is being saved.

    If the checkpoint does not fit, the threads of orbax and tensorstore print dozens of tracebacks,
    some past any hook or logger. The main thread says the same once, so only then is the text lost.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._held: list[str] = []

    def write(self, text: str) -> int:
        if not SAVING.is_set():
            held, self._held = self._held, []
            self._stream.write("".join(held))
        elif threading.get_ident() != threading.main_thread().ident:
            self._held.append(text)
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _silence(stream: TextIO) -> None:
    """Python would complain again when it flushes the stream at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
