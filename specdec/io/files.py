"""Reads the small text files of a checkpoint, and writes any file atomically."""

import contextlib
import json
import os
from collections.abc import Iterator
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


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(content, indent=indent) + "\n", "utf-8")
