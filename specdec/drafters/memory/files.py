"""A memory on disk: the entries of one scope, in a safetensors file."""

import os
import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from specdec.drafters.memory.table import WORDS
from specdec.errors import SpecdecError, check_type
from specdec.storage.atomic import atomic_write, writing

_FORMAT = "specdec-memory"
_VERSION = "1"
"""Covers the layout of an entry and the keys of the n-grams."""
_HEADER_BYTES = 4096
_REMEDY = "It is left as it is. Name another file, or delete it."

Place = str | os.PathLike[str]


def write(place: Place, entries: np.ndarray, tokenizer: str) -> None:
    """Writes the whole file or nothing. It replaces only an intact memory of this tokenizer."""
    path = check_destination(place)
    if path.exists() and read(path)[1] != tokenizer:
        raise SpecdecError(f"{path} is the memory of another tokenizer. {_REMEDY}")
    metadata = {"format": _FORMAT, "version": _VERSION, "tokenizer": tokenizer}
    metadata["crc32"] = _checksum(entries, tokenizer)
    with writing(path), atomic_write(path.resolve()) as partial:
        partial.touch(0o600)  # The answers can be read from it.
        partial.write_bytes(safetensors.numpy.save({"entries": entries}, metadata))


def check_destination(place: Place) -> Path:
    check_type("path", place, str | os.PathLike, "a path")
    if not (path := Path(place).expanduser()).parent.is_dir():
        raise SpecdecError(f"There is no folder {path.parent} for the memory. Create it first.")
    return path


def read(place: Place) -> tuple[np.ndarray, str]:
    """The entries and the tokenizer's fingerprint."""
    check_type("path", place, str | os.PathLike, "a path")
    path = Path(place).expanduser()
    try:
        with path.open("rb") as stream:
            if f'"{_FORMAT}"'.encode() not in stream.read(_HEADER_BYTES):
                raise SpecdecError(f"{path} is not a memory file, or is damaged. {_REMEDY}")
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (version := metadata.get("version")) != _VERSION:
                raise SpecdecError(
                    f"{path} has format version {version!r:.20}, and this specdec reads "
                    f"{_VERSION}. Upgrade specdec, or name another file."
                )
            entries = file.get_tensor("entries")
    except OSError as error:
        raise SpecdecError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, TypeError) as error:
        raise SpecdecError(f"{path} is damaged ({error!s:.200}). {_REMEDY}") from error
    is_whole = entries.dtype == np.uint32 and entries.shape[1:] == (WORDS,)
    tokenizer = metadata.get("tokenizer", "")
    if not (is_whole and metadata.get("crc32") == _checksum(entries, tokenizer)):
        raise SpecdecError(f"{path} is damaged: its contents have changed. {_REMEDY}")
    return entries, tokenizer


def _checksum(entries: np.ndarray, tokenizer: str) -> str:
    return f"{zlib.crc32(entries.tobytes(), zlib.crc32(tokenizer.encode())):08x}"
