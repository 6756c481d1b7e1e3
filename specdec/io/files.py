"""Turns bytes into text, reads the small files of a checkpoint, and writes files atomically."""

import contextlib
import io
import json
import os
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.io.escaping import for_terminal

_EXAMINED_BYTES = 2**20
# Other single-byte encodings are left out, since short Western text gets mistaken for them.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("ascii", "cp1252", "cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949"),
)
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")

SAVING = threading.Event()
"""Set while a training checkpoint is being written, and from then on if it did not fit."""


def damaged(path: Path, reason: object) -> SpecdecError:
    """The error for a file that cannot be used as it is."""
    return SpecdecError(
        f"Cannot read {path}: {str(reason).rstrip('.'):.300}. "
        "Repair the file, or delete it and download or save the model again."
    )


def open_text(file: Any, name: object) -> io.TextIOWrapper:
    """A binary file as text, with newlines for its line ends. Every reader decodes through this."""
    import chardet

    buffered = io.BufferedReader(file, _EXAMINED_BYTES + 1)
    start = buffered.peek()
    found = chardet.detect(
        start, max_bytes=_EXAMINED_BYTES, include_encodings=_ENCODINGS, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"
    if start[: _EXAMINED_BYTES - 3].isascii() and not encoding.startswith("utf"):
        encoding = "utf-8"  # Only the start was examined, and ASCII is a part of UTF-8.
    if encoding not in _CERTAIN:
        note = f"{name}: not UTF-8, so read as {encoding}. If that is wrong, save it as UTF-8."
        warnings.warn(for_terminal(note), stacklevel=2)
    return io.TextIOWrapper(buffered, encoding)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file, open_text(file, path) as text:
            return text.read()
    except (OSError, UnicodeError) as error:
        raise damaged(path, error) from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise damaged(path, "it does not hold a JSON object")
    return content


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a temporary path to write, and moves that file to `path` once it is on the disk.

    A failure or a kill leaves the old file or the new one, never a part. A process that has the
    old file open or mapped keeps reading it.
    """
    # A fixed name, so that the next write removes what a killed one left.
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(place: object, remedy: str = "and start again") -> Iterator[None]:
    """Explains a write that fails, as on a full disk."""
    try:
        yield
    except OSError as error:
        raise SpecdecError(
            f"Cannot write {place}: {error.strerror or error}. Check the path and the free space, "
            f"{remedy}."
        ) from error


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(content, indent=indent) + "\n", "utf-8")
