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

RESUMING = "and repeat the command, which keeps what is already measured"
_LONGEST_HEADER, _CHANGES_SHOWN = 1 << 20, 8


class Journal:
    """JSON Lines: a header with the version and `config`, then one entry a line.

    Opening it again with the same `config` continues it. A last line that a kill tore is dropped.

    The entries of `environment()` in `config` may differ, with a warning. The file can then be
    read anywhere, but it takes new entries only if nothing differs except specdec's own code.

    `upgrade` takes a stored config and `config`, and gives the first in today's form. Files of
    versions before `version` open too. `remedy` ends the refusal of another run's file.

    Attributes:
        config: The file's own, so it names the environment in which the file was begun.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        config: Mapping[str, Any],
        upgrade: Callable[[Any, Any], Mapping[str, Any]] = lambda stored, _: stored,
        *,
        version: int = 1,
        remedy: str = "Choose another place for the output",
    ) -> None:
        self._version, self._remedy = version, remedy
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
        header = _line({"version": self._version, "config": self.config})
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
        if header.get("version") not in range(1, self._version + 1) or not isinstance(stored, dict):
            raise SpecdecError(
                f"{self.path} does not hold results of version {self._version} or earlier. Choose "
                "another place for the output."
            )
        self.config, self._changes = stored, differences(self._upgrade(stored, config), config)
        self._refuse(self._changes.keys() - environment().keys())
        for key, (old, new) in self._changes.items():
            note = f"{key} was {old!r} and is now {new!r}, so new timings may differ"
            warnings.warn(f"{self.path} holds earlier results: {note}.", stacklevel=1)

    def _refuse(self, keys: Set[str]) -> None:
        refuse(self.path, {key: self._changes[key] for key in sorted(keys)}, self._remedy)


def peek(path: Path) -> dict[str, Any]:
    """The config in a journal's header. It is empty where none can be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        config = (_parsed(file.readline(_LONGEST_HEADER)) or {}).get("config")
        return config if isinstance(config, dict) else {}
    return {}


def refuse(path: Path, changes: Mapping[str, tuple], remedy: str) -> None:
    """Names each value that has changed, if any has."""
    places: dict[tuple[str, str], list[str]] = {}
    for *outer, key, change in _innermost(changes):
        places.setdefault((key, change), []).extend(outer[-1:])
    listed = [
        f"{key}{' of ' * bool(owners)}{' and '.join(owners)} {change}"
        for (key, change), owners in places.items()
    ]
    if listed:
        shown = "; ".join(listed[:_CHANGES_SHOWN]) + "; and more" * (len(listed) > _CHANGES_SHOWN)
        raise SpecdecError(f"{path} holds the results of another run: {shown}. {remedy}.")


def _innermost(changes: Mapping[str, tuple], *outer: str) -> Iterator[tuple[str, ...]]:
    for key, (old, new) in changes.items():
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _innermost(differences(old, new), *outer, key)
        else:
            yield *outer, key, f"was {old!r:.200} and is now {new!r:.200}"


def _line(entry: Mapping[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) else None
