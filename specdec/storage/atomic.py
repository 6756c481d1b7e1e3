"""Writes files in one step, and explains a write that fails."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError

SAVING = threading.Event()
"""Set while a training checkpoint is being written, and from then on if it did not fit."""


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
