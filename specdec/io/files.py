"""Turns bytes into text, and reads small text and JSON files."""

import io
import json
import os
import warnings
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.io.escaping import for_terminal

EXAMINED_BYTES = 2**20
_MOST_CHARACTERS = 2**20
_SURE = 0.4
"""Below this confidence, chardet mistakes short texts for those of a related code page."""


class UnsureEncoding(UnicodeError):
    """The bytes do not tell their encoding."""


def damaged(path: Path, reason: object) -> SpecdecError:
    """The error for a file that cannot be used as it is."""
    return SpecdecError(
        f"Cannot read {path}: {str(reason).rstrip('.'):.300}. "
        "Repair the file, or delete it and download or save the model again."
    )


def open_text(
    file: io.BufferedReader, name: object, encoding: str | None = None
) -> io.TextIOWrapper:
    """A binary file as text, with newlines for its line ends. Every reader decodes through this."""
    return io.TextIOWrapper(file, encoding or _encoding_of(file.peek(), name))


def _encoding_of(start: bytes, name: object) -> str:
    import chardet

    found = chardet.detect(
        start, max_bytes=EXAMINED_BYTES, exclude_encodings=["utf-7"], compat_names=False
    )
    encoding = found["encoding"] or "utf-8"
    if encoding.startswith("utf"):
        return encoding
    if start[: EXAMINED_BYTES - 3].isascii():
        return "utf-8"  # Only the start was examined, and ASCII is a part of UTF-8.
    if found["confidence"] < _SURE:
        raise UnsureEncoding(f"it is not valid UTF-8, and its encoding is unclear ({encoding}?)")
    warnings.warn(for_terminal(f"{name}: not UTF-8, so read as {encoding}."), stacklevel=3)
    return encoding


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file, open_text(file, path) as text:
            return text.read()
    except UnicodeError as error:
        raise SpecdecError(f"Cannot read {path}: {error}. Save it as UTF-8.") from error
    except OSError as error:
        raise damaged(path, error) from error


def read_given(what: str, path: str | os.PathLike[str]) -> str:
    """A small file that the user has named, such as a config. Messages call it `what`."""
    start = f"Cannot read the {what} {os.fspath(path)!r:.200}"
    try:
        with open(os.path.expanduser(path), "rb") as file, open_text(file, path) as text:
            content = text.read(_MOST_CHARACTERS + 1)
    except UnicodeError as error:
        raise SpecdecError(f"{start}: {error}. Save it as UTF-8.") from error
    except OSError as error:
        raise SpecdecError(f"{start}: {error.strerror or error}. Check the path.") from error
    if len(content) > _MOST_CHARACTERS:
        raise SpecdecError(f"{start}: it has over {_MOST_CHARACTERS:,} characters. Shorten it.")
    return content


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
