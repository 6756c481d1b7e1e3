"""Turns a file or standard input into numbered lines, whatever its compression and encoding."""

import codecs
import contextlib
import gzip
import io
import os
import re
import sys
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, BinaryIO

from specdec.errors import SpecdecError
from specdec.io.escaping import for_terminal

LONGEST_RECORD = 2**24
"""Characters in a line, a row or an element of an array."""
TOO_LONG = f"the record has over {LONGEST_RECORD:,} characters. Split it"

Piece = tuple[int, str]
"""A line's number and its text. A long line comes in several pieces."""

_PIECE = 2**16
_SNIFFED_BYTES = 512
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Office file",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "an RTF file",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
}
_UNDECODED = re.compile(r"[\udc80-\udcff]")
_DECODED = re.compile(r"[^\x00-\x7f\udc80-\udcff]")
# Other legacy encodings, read as Windows-1252, give rare signs or runs of accented letters.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\xa0-\xa3\xa7\xa9-\xab\xae\xb0\xb2\xb4\xb5\xb7\xba-\xbd\xbf-\xff"
    r"\u0152\u0153\u2013-\u201e\u2022\u2026\u20ac\u2122]|[\xc0-\xff]{4}"
)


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
    def open(self) -> Iterator[tuple[BinaryIO, str]]:
        """The uncompressed bytes, and the Unicode encoding that their start suggests."""
        try:
            with contextlib.ExitStack() as stack:
                if self._path == "-":
                    file: Any = sys.stdin.buffer
                else:
                    file = stack.enter_context(open(os.path.expanduser(self._path), "rb"))
                head = file.read(_SNIFFED_BYTES)
                if head.startswith(b"\x1f\x8b"):
                    file = stack.enter_context(gzip.GzipFile(fileobj=_rewound(head, file)))
                    head = file.read(_SNIFFED_BYTES)
                for magic, kind in _FOREIGN.items():
                    if head.startswith(magic):
                        raise self.error(None, f"this is {kind}. Supply text, JSON or CSV")
                yield _rewound(head, file), _unicode_encoding(head)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            problem = f"the gzip data is damaged ({error}). Download or compress it again"
            raise self.error(None, problem) from error
        except OSError as error:
            problem = f"cannot read it ({error.strerror or error}). Check the path"
            raise self.error(None, problem) from error

    def pieces(self) -> Iterator[Piece]:
        """The text, with every kind of line end as a newline."""
        line, is_unicode, is_western = 1, False, False
        with self.open() as (file, encoding):
            errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
            reader = io.TextIOWrapper(file, encoding, errors)
            try:
                while piece := reader.readline(_PIECE):
                    if "\0" in piece:
                        raise self.error(line, "this is binary data. Supply text, JSON or CSV")
                    is_unicode = is_unicode or bool(_DECODED.search(piece))
                    if not piece.isascii() and _UNDECODED.search(piece):
                        piece = self._as_western(line, piece, is_unicode)
                        if not is_western:
                            note = f"{self.name}, line {line}: not UTF-8, so read as Windows-1252."
                            warnings.warn(for_terminal(note), stacklevel=2)
                        is_western = True
                    # Joined files have byte-order marks in the middle too.
                    yield line, piece.removeprefix("\ufeff")
                    line += piece.endswith("\n")
            except UnicodeError as error:
                problem = f"the {encoding.upper()} text breaks off. Save the file again as UTF-8"
                raise self.error(None, problem) from error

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

    def _as_western(self, line: int, piece: str, is_unicode: bool) -> str:
        text = None if is_unicode else western_text(piece.encode(errors="surrogateescape"))
        if text is None:
            raise self.error(line, "the text is not valid UTF-8. Save the file as UTF-8")
        return text


def western_text(content: bytes) -> str | None:
    """`content` as Windows-1252, if that reads like a Western European language."""
    text = content.decode("cp1252", errors="replace")
    return None if _NOT_WESTERN.search(text) else text


def _unicode_encoding(head: bytes) -> str:
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if head.startswith(codecs.encode("\ufeff", encoding)):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of its ASCII characters.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _rewound(head: bytes, rest: BinaryIO) -> BinaryIO:
    return io.BufferedReader(_Rewound(head, rest))


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since pipes cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto1(buffer)
