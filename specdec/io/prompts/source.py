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
from specdec.io.files import EXAMINED_BYTES, UnsureEncoding, open_text
from specdec.io.prompts.fields import BadRecord

LONGEST_RECORD = 2**24
"""Characters in a line, a row or an element of an array."""
TOO_LONG = f"the record has over {LONGEST_RECORD:,} characters. Split it"

Piece = tuple[int, str]
"""A line's number and its text. A long line comes in several pieces."""

_PIECE = 2**16
_MOST_WARNINGS = 20
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with the `encoding` option"
_GZIP_START = b"\x1f\x8b"
_FOREIGN = {
    "an Office file": (".xlsx", ".xlsm", ".xls", ".ods", ".docx", ".doc", ".odt"),
    "a formatted document": (".pdf", ".rtf"),
    "an archive": (".zip", ".tar", ".tgz", ".xz", ".zst", ".bz2", ".7z"),
}


class Source:
    """A path, or `-` for standard input.

    Attributes:
        arrived: For standard input, once it is open: the lines that can be read without waiting.
    """

    arrived: int | None = None

    def __init__(self, path: str | os.PathLike[str], encoding: str | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise SpecdecError(f"Expected the path of a file, not {path!r:.60}.")
        self._path = os.fspath(path)
        self.name = "standard input" if self._path == "-" else self._path
        self.suffix = PurePath(self._path.lower().removesuffix(".gz")).suffix
        self.is_parquet = self.suffix in (".parquet", ".pq")
        self._told: set[str] = set()
        self._encoding = encoding
        if encoding is not None:
            try:
                "".encode(encoding)
            except (LookupError, TypeError, ValueError):
                raise SpecdecError(
                    f"encoding must be one of Python's, such as cp1251, not {encoding!r:.60}."
                ) from None
            if self.is_parquet:
                raise self.error(None, "Parquet is always UTF-8. Leave `encoding` out")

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
                    raw: Any = _StandardInput()
                else:
                    raw = stack.enter_context(open(os.path.expanduser(self._path), "rb"))
                file = io.BufferedReader(raw, EXAMINED_BYTES)
                if file.peek().startswith(_GZIP_START):
                    raw = gzip.GzipFile(fileobj=file)
                    file = io.BufferedReader(raw, EXAMINED_BYTES)
                elif self._path == "-":
                    self.arrived = len(file.peek().splitlines())
                yield stack.enter_context(open_text(file, self.name, self._encoding))
        except UnsureEncoding as error:
            raise self.error(None, f"{error}. {_NAME_THE_ENCODING}") from error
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
            while piece := self._piece(file, line):
                if "\0" in piece:
                    raise self.error(line, "a NUL character makes this binary data. Remove it")
                # Joined files have byte-order marks in the middle too.
                yield line, piece.removeprefix("\ufeff")
                line += piece.endswith("\n")

    def _piece(self, file: TextIO, line: int) -> str:
        try:
            return file.readline(_PIECE)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # It decodes ahead of the line.
                line += error.object[: error.start].count(b"\n")
            problem = f"this is binary data, or not valid {file.encoding.upper()}"
            raise self.error(line, f"{problem}. {_NAME_THE_ENCODING}") from error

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
    """Gives what has arrived. Closing it leaves the process's own stream open."""

    _has_ended = False  # A terminal would wait for another Ctrl-D at each read.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._has_ended:
            return 0
        stdin = sys.stdin  # Held, since closing it at exit under a thread that waits here aborts.
        data = stdin.buffer.read1(len(buffer))  # type: ignore[union-attr]
        buffer[: len(data)] = data
        self._has_ended = not data
        return len(data)
