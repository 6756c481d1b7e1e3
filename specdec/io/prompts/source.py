"""Turns a file or standard input into numbered lines, whatever its compression and encoding."""

import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, TextIO

from specdec.errors import SpecdecError
from specdec.io.escaping import for_terminal
from specdec.io.files import open_text

LONGEST_RECORD = 2**24
"""Characters in a line, a row or an element of an array."""
TOO_LONG = f"the record has over {LONGEST_RECORD:,} characters. Split it"

Piece = tuple[int, str]
"""A line's number and its text. A long line comes in several pieces."""

_PIECE = 2**16
_GZIP_START = b"\x1f\x8b"
_FOREIGN = {
    "an Office file": (".xlsx", ".xlsm", ".xls", ".ods", ".docx", ".doc", ".odt"),
    "a formatted document": (".pdf", ".rtf"),
    "a Parquet file": (".parquet",),
    "an archive": (".zip", ".tar", ".tgz", ".xz", ".zst", ".bz2", ".7z"),
}
_NOT_TEXT = "this is binary data, or not valid {}. Supply text, JSON or CSV, saved as UTF-8"


class Source:
    """A path, or `-` for standard input."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise SpecdecError(f"Expected the path of a file, not {path!r:.60}.")
        self._path = os.fspath(path)
        self.name = "standard input" if self._path == "-" else self._path
        self.suffix = PurePath(self._path.lower().removesuffix(".gz")).suffix

    def error(self, line: int | None, problem: str) -> SpecdecError:
        place = self.name if line is None else f"{self.name}, line {line}"
        return SpecdecError(for_terminal(f"{place}: {problem}."))

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        """The uncompressed text."""
        for kind, suffixes in _FOREIGN.items():
            if self.suffix in suffixes:
                raise self.error(None, f"this is {kind}. Supply text, JSON or CSV")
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
            raise self.error(None, _NOT_TEXT.format(error.encoding.upper())) from error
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
                    raise self.error(line, _NOT_TEXT.format("text"))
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

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return sys.stdin.buffer.readinto(buffer)  # type: ignore[attr-defined]
