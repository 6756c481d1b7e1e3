"""A safetensors file that names its format, version and tokenizer, and carries a checksum."""

import dataclasses
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from specdec.errors import SpecdecError, check_type
from specdec.storage.atomic import atomic_write, writing

_HEADER_BYTES = 4096

Place = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class SealedFormat:
    """The metadata are `format`, `version`, `tokenizer` and `crc32`, as 8 hex digits.

    Attributes:
        arrays: Their names, in the order of the checksum.
        noun: What a message calls such a file.
        remedy: For one that cannot be used.
        sums_tokenizer: Whether the checksum begins with the tokenizer's fingerprint.
        mode: The permissions of a new file.
    """

    name: str
    version: str
    arrays: tuple[str, ...]
    noun: str
    remedy: str
    sums_tokenizer: bool = False
    mode: int = 0o666

    def recognises(self, path: Path) -> bool:
        """By the header alone, so also if it is damaged."""
        with path.open("rb") as file:
            head = file.read(_HEADER_BYTES)
        return head[4:9] == b"\0\0\0\0{" and f'"{self.name}"'.encode() in head

    def write(self, path: Path, arrays: Sequence[np.ndarray], tokenizer: str) -> None:
        """Writes the whole file or nothing."""
        metadata = {"format": self.name, "version": self.version, "tokenizer": tokenizer}
        metadata["crc32"] = self._checksum(arrays, tokenizer)
        named = dict(zip(self.arrays, arrays, strict=True))
        with writing(path), atomic_write(path.resolve()) as partial:
            partial.touch(self.mode)
            partial.write_bytes(safetensors.numpy.save(named, metadata))

    def read(self, place: Place) -> tuple[list[np.ndarray], str]:
        """The arrays and the tokenizer's fingerprint."""
        path = _path(place)
        try:
            if not self.recognises(path):
                raise SpecdecError(f"{path} is not a {self.noun}, or is damaged. {self.remedy}")
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if (version := metadata.get("version")) != self.version:
                    raise SpecdecError(
                        f"{path} has format version {version!r:.20}, and this specdec reads "
                        f"{self.version}. Upgrade specdec, or name another file."
                    )
                arrays = [file.get_tensor(name) for name in self.arrays]
        except OSError as error:
            raise SpecdecError(f"Cannot read {path}: {error.strerror or error}.") from error
        except (safetensors.SafetensorError, TypeError) as error:
            raise self.damaged(path, f"{error!s:.200}") from error
        tokenizer = metadata.get("tokenizer")
        if tokenizer is None or metadata.get("crc32") != self._checksum(arrays, tokenizer):
            raise self.damaged(path)
        return arrays, tokenizer

    def damaged(self, path: Place, cause: str = "its contents have changed") -> SpecdecError:
        return SpecdecError(f"{path} is damaged: {cause}. {self.remedy}")

    def _checksum(self, arrays: Sequence[np.ndarray], tokenizer: str) -> str:
        total = zlib.crc32(tokenizer.encode() * self.sums_tokenizer)
        for array in arrays:
            total = zlib.crc32(np.ascontiguousarray(array).data, total)
        return f"{total:08x}"


def destination(place: Place) -> Path:
    """Refuses a missing folder, so that the work for the file is not wasted."""
    with writing(path := _path(place)):
        if not path.parent.is_dir():
            raise SpecdecError(f"There is no folder {path.parent}. Create it first.")
    return path


def _path(place: Place) -> Path:
    check_type("path", place, str | os.PathLike, "a path")
    return Path(place).expanduser()
