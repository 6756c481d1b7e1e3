"""A file of results that only grows, and that belongs to one configuration."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.storage.atomic import writing
from specdec.storage.environment import CODE, environment
from specdec.storage.identity import as_json, differences

JOURNAL_VERSION = 1
RESUMING = "and repeat the command, which keeps what is already measured"
_LONGEST_HEADER = 1 << 20


class Journal:
    """JSON Lines: a header with the version and `config`, then one entry a line.

    Opening it again with the same `config` continues it. A last line that a kill tore is dropped.

    The entries of `environment()` in `config` may differ, with a warning. The file can then be
    read anywhere, but it takes new entries only if nothing differs except specdec's own code.

    `upgrade` takes a stored config and `config`, and gives the first in today's form.

    Attributes:
        config: The file's own, so it names the environment in which the file was begun.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        config: Mapping[str, Any],
        upgrade: Callable[[Any, Any], Mapping[str, Any]] = lambda stored, _: stored,
    ) -> None:
        self.path, self.config, self._upgrade = Path(path), as_json(config), upgrade
        self._changes: dict[str, tuple] = {}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(self.path, "a+b")  # noqa: SIM115  Closed by __exit__.
        except OSError as error:
            raise SpecdecError(f"Cannot write {path}: {error}. Choose another place.") from None
        try:
            self._lock()
            self._resume(config)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        # Closing repeats a write that failed, which has been reported already.
        with contextlib.suppress(OSError):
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
        self._refuse(self._changes.keys() - {CODE})
        # An entry that other code measured says so.
        self._write(_line({**entry, **{key: new for key, (_, new) in self._changes.items()}}))

    def _write(self, line: bytes) -> None:
        with writing(self.path, RESUMING):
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

    def _resume(self, config: Mapping[str, Any]) -> None:
        header = _line({"version": JOURNAL_VERSION, "config": self.config})
        self._file.seek(0)
        first = self._file.readline(_LONGEST_HEADER)
        if first != header and header.startswith(first):
            self._write(header[len(first) :])
            return
        self._check(_parsed(first) or {}, config)
        whole = len(first) + sum(len(line) for line in self._file if line.endswith(b"\n"))
        self._file.truncate(whole)

    def _check(self, header: dict[str, Any], config: Mapping[str, Any]) -> None:
        stored = header.get("config")
        if header.get("version") != JOURNAL_VERSION or not isinstance(stored, dict):
            raise SpecdecError(
                f"{self.path} does not hold results of version {JOURNAL_VERSION}. Choose another "
                "place for the output."
            )
        self.config, self._changes = stored, differences(self._upgrade(stored, config), config)
        self._refuse(self._changes.keys() - environment().keys())
        for key, (old, new) in self._changes.items():
            note = f"{key} was {old!r} and is now {new!r}, so new timings may differ"
            warnings.warn(f"{self.path} holds earlier results: {note}.", stacklevel=1)

    def _refuse(self, keys: Set[str]) -> None:
        for key in sorted(keys):
            old, new = self._changes[key]
            raise SpecdecError(
                f"{self.path} holds the results of another run: {key} was {old!r:.200} and is now "
                f"{new!r:.200}. Choose another place for the output."
            )


def _line(entry: Mapping[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) else None
