"""The folders in the user's cache: what may be kept there, and their limits.

Everything in them can be made again, so an entry that cannot be read or written is no error.
"""

import contextlib
import hashlib
import os
import pickle
import tempfile
import threading
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError

VERSION = 1
KINDS = ("weights", "timings", "programs")
_MOST_BYTES = {"timings": 4 << 20, "programs": 1 << 30}
_CHECKSUM_BYTES = 32

MAY_WORK = threading.Event()
"""Cleared while passes are being timed, which work in the background would disturb."""
MAY_WORK.set()
_allowed: set[str] = set()
"""Empty in a library's caller, who may have changed anything: keys cover only specdec's code."""


def cache_folder(name: str) -> Path:
    """A folder of specdec's own in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "specdec", name)


def keep_all() -> None:
    """For a command that runs only specdec's code. `SPECDEC_KEEP` can narrow the kinds down."""
    _allowed.update(KINDS)


def forbid(*kinds: str) -> None:
    """From now on, this process neither reads nor writes entries of these kinds."""
    _allowed.difference_update(kinds)


def keeps(kind: str) -> bool:
    return kind in _allowed and kind in _chosen()


def _chosen() -> set[str]:
    text = os.environ.get("SPECDEC_KEEP", "")
    kinds = set(text.lower().replace(",", " ").split() or KINDS)
    if kinds != {"none"} and not kinds <= set(KINDS):
        raise SpecdecError(
            f"SPECDEC_KEEP is {text!r:.60}. Unset it, or use none or some of {','.join(KINDS)}."
        )
    return kinds


def read(kind: str, key: str) -> Any:
    """The stored value, or None if it is missing or damaged."""
    path = cache_folder(kind) / key
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, pickled = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, pickled):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    # JAX's executables are pickles in any case, so only its owner can write to the folder.
    return pickle.loads(pickled)


def has(kind: str, key: str) -> bool:
    """Whether there is such an entry. Asking counts as using it."""
    try:
        os.utime(cache_folder(kind) / key)
    except OSError:
        return False
    return True


def write(kind: str, key: str, value: Any) -> None:
    """Replaces the entry in one step, so that any number of processes may read and write."""
    folder, pickled = cache_folder(kind), pickle.dumps(value)
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        evict(folder, _MOST_BYTES[kind] - len(pickled))
        descriptor, partial = tempfile.mkstemp(".partial", dir=folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, pickled) + pickled)
            os.replace(partial, folder / key)
        finally:
            Path(partial).unlink(missing_ok=True)


def evict(folder: Path, most_bytes: float) -> None:
    """Deletes the least recently used entries until the rest fit.

    Files whose names differ only in their suffixes are one entry. Locks stay, since a process
    may be holding them.
    """
    entries: dict[str, dict[Path, os.stat_result]] = {}
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
            if path.is_file() and path.suffix != ".lock":
                entries.setdefault(path.name.lstrip(".").partition(".")[0], {})[path] = path.stat()
    total = 0
    for files in sorted(entries.values(), key=lambda x: -max(s.st_mtime_ns for s in x.values())):
        total += sum(status.st_size for status in files.values())
        if total > most_bytes:
            for path in files:
                path.unlink(missing_ok=True)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{VERSION} {key}".encode() + content).digest()
