"""A file of results that only grows, and that belongs to one configuration."""

import hashlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from specdec import ops
from specdec.errors import SpecdecError

JOURNAL_VERSION = 1
_TIMED_CODE = ("ops", "models", "decoding", "drafters", "early_exit")
_LONGEST_HEADER = 1 << 20


def environment() -> dict[str, Any]:
    """What else decides a timing: versions, devices, and the code that is timed."""
    package, code = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(file for part in _TIMED_CODE for file in (package / part).rglob("*")):
        if path.suffix in (".py", ".so"):
            code.update(path.read_bytes())
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib")}
    return versions | {
        "specdec code": code.hexdigest()[:12],
        "python": platform.python_version(),
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "processor": f"{os.cpu_count()} x {_processor()}",
        "native kernels": ops.native_available() and os.environ.get("SPECDEC_KERNELS", True),
    }


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


class Journal:
    """JSON Lines: a header with the version and `config`, then one entry a line.

    Opening it again with the same `config` continues it. A last line that a kill tore is dropped.
    """

    def __init__(self, path: str | os.PathLike[str], config: Mapping[str, Any]) -> None:
        self.path = Path(path)
        header = _line({"version": JOURNAL_VERSION, "config": config})
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(self.path, "a+b")  # noqa: SIM115  Closed by __exit__.
        except OSError as error:
            raise SpecdecError(f"Cannot write {path}: {error}. Choose another place.") from None
        try:
            self._lock()
            self._resume(header)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with open(self.path, "rb") as file:
            file.readline()
            for number, line in enumerate(file, 2):
                entry = _parsed(line)
                if entry is None:
                    raise SpecdecError(
                        f"{self.path}, line {number}, is damaged. Delete that line to measure "
                        "its part again."
                    )
                yield entry

    def append(self, entry: Mapping[str, Any]) -> None:
        self._write(_line(entry))

    def _write(self, line: bytes) -> None:
        self._file.write(line)
        self._file.flush()
        os.fsync(self._file.fileno())

    def _lock(self) -> None:
        if os.name != "posix":
            return
        import fcntl

        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SpecdecError(f"Another run is writing {self.path}. Wait for it.") from None

    def _resume(self, header: bytes) -> None:
        self._file.seek(0)
        first = self._file.readline(_LONGEST_HEADER)
        if first != header and header.startswith(first):
            self._write(header[len(first) :])
            return
        self._check(_parsed(first) or {}, json.loads(header)["config"])
        whole = len(first) + sum(len(line) for line in self._file if line.endswith(b"\n"))
        self._file.truncate(whole)

    def _check(self, header: dict[str, Any], config: dict[str, Any]) -> None:
        stored = header.get("config")
        if header.get("version") != JOURNAL_VERSION or not isinstance(stored, dict):
            raise SpecdecError(
                f"{self.path} does not hold results of version {JOURNAL_VERSION}. Choose another "
                "place for the output."
            )
        for key in sorted(stored.keys() | config.keys()):
            if stored.get(key) != config.get(key):
                raise SpecdecError(
                    f"{self.path} holds the results of another run: {key} was "
                    f"{stored.get(key)!r:.200} and is now {config.get(key)!r:.200}. Choose "
                    "another place for the output."
                )


def _line(entry: Mapping[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) else None
