"""Turns bytes into text, and reads small text and JSON files."""

import io
import json
import warnings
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
