"""Turns a file or standard input into numbered lines, whatever its compression and encoding."""

import contextlib
import gzip
import io
import os
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, TextIO

from specdec.errors import SpecdecError
from specdec.io.escaping import for_terminal
from specdec.io.files import open_text
from specdec.io.prompts.fields import BadRecord

LONGEST_RECORD = 2**24
"""Characters in a line, a row or an element of an array."""
TOO_LONG = f"the record has over {LONGEST_RECORD:,} characters. Split it"

Piece = tuple[int, str]
"""A line's number and its text. A long line comes in several pieces."""

_PIECE = 2**16
_MOST_WARNINGS = 20
_GZIP_START = b"\x1f\x8b"
_FOREIGN = {
    "an Office file": (".xlsx", ".xlsm", ".xls", ".ods", ".docx", ".doc", ".odt"),
    "a formatted document": (".pdf", ".rtf"),
    "an archive": (".zip", ".tar", ".tgz", ".xz", ".zst", ".bz2", ".7z"),
}


class Source:
    """A path, or `-` for standard input."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise SpecdecError(f"Expected the path of a file, not {path!r:.60}.")
        self._path = os.fspath(path)
        self.name = "standard input" if self._path == "-" else self._path
        self.suffix = PurePath(self._path.lower().removesuffix(".gz")).suffix
        self.is_parquet = self.suffix in (".parquet", ".pq")
        self._told: set[str] = set()

    def error(self, line: int | None, problem: str) -> SpecdecError:
        return SpecdecError(self._message(line, problem))

    def warn(self, line: int, note: str) -> None:
        """Says each thing once, at the first line that it concerns."""
        if note not in self._told and len(self._told) < _MOST_WARNINGS:
            self._told.add(note)
            warnings.warn(self._message(line, note), stacklevel=3)

    def _message(self, line: int | None, text: str) -> str:
        place = "" if line is None else f", {'row' if self.is_parquet else 'line'} {line}"
        return for_terminal(f"{self.name}{place}: {text}.")

    @contextlib.contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Adds the file and the line to what is wrong with a record."""
        try:
            yield
        except BadRecord as problem:
            raise self.error(line, str(problem)) from None
        except RecursionError:
            raise self.error(line, "the record is nested too deeply. Flatten it") from None

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        """The uncompressed text."""
        for kind, suffixes in _FOREIGN.items():
            if self.suffix in suffixes:
                raise self.error(None, f"this is {kind}. Supply text, JSON, CSV or Parquet")
        try:
            with contextlib.ExitStack() as stack:
                if self._path == "-":
                    if sys.stdin is None or sys.stdin.closed:
                        raise self.error(None, "it is closed. Name a file, or pipe one in")
                    file: Any = io.BufferedReader(_StandardInput())
                else:
                    file = stack.enter_context(open(os.path.expanduser(self._path), "rb"))
                if file.peek().startswith(_GZIP_START):
                    file = gzip.GzipFile(fileobj=file)
                yield stack.enter_context(open_text(file, self.name))
        except UnicodeDecodeError as error:
            problem = f"this is binary data, or not valid {error.encoding.upper()}"
            raise self.error(None, f"{problem}. Supply text, saved as UTF-8") from error
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            problem = f"the gzip data is damaged ({error}). Download or compress it again"
            raise self.error(None, problem) from error
        except OSError as error:
            problem = f"cannot read it ({error.strerror or error}). Check the path"
            raise self.error(None, problem) from error

    def pieces(self) -> Iterator[Piece]:
        """The text, with every kind of line end as a newline."""
        line = 1
        with self.open() as file:
            while piece := file.readline(_PIECE):
                if "\0" in piece:
                    raise self.error(line, "a NUL character makes this binary data. Remove it")
                # Joined files have byte-order marks in the middle too.
                yield line, piece.removeprefix("\ufeff")
                line += piece.endswith("\n")

    def lines(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Joins the pieces of each line."""
        line, text = 0, ""
        for line, piece in pieces:
            text += piece
            if len(text) > LONGEST_RECORD:
                raise self.error(line, TOO_LONG)
            if text.endswith("\n"):
                yield line, text
                text = ""
        if text:
            yield line, text


class _StandardInput(io.RawIOBase):
    """Closing it leaves the process's own stream open."""

    _has_ended = False  # A terminal would wait for another Ctrl-D at each read.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._has_ended:
            return 0
        count = sys.stdin.buffer.readinto(buffer)  # type: ignore[union-attr]
        self._has_ended = count < len(buffer)
        return count
