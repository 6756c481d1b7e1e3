"""Reads the small text files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError


def damaged(path: Path, reason: object) -> SpecdecError:
    """The error for a file that cannot be used as it is."""
    return SpecdecError(
        f"Cannot read {path}: {str(reason).rstrip('.'):.300}. "
        "Repair the file, or delete it and download or save the model again."
    )


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Windows tools write. Line ends become newlines."""
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
        return path.read_text("utf-16" if is_utf16 else "utf-8-sig")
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
