"""Weights that are converted once into a file, and then paged in as a pass reads them.

The file is a header, then each array on a page boundary. The header holds the format's version, a
digest of all that the content depends on, and the content's checksum.
"""

import contextlib
import hashlib
import math
import mmap
import os
import shutil
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from specdec.errors import SpecdecError
from specdec.storage.atomic import atomic_write
from specdec.storage.store import cache_folder

VERSION = 1
_MAGIC = b"specdecW"
_HEADER = struct.Struct("<8sI32sI")
_PAGE = 4096
_BLOCK = 8 << 20


def file_for(folder: str | os.PathLike[str] | None, identity: str) -> Path:
    """Where the weights of one checkpoint at one precision are kept."""
    base = cache_folder("offload") if folder is None else Path(folder).expanduser()
    return base / f"{_digest(identity).hex()[:32]}.weights"


class WeightFile:
    """The file for arrays of these `shapes`. `sources` must change whenever their values would."""

    def __init__(self, path: Path, sources: str, shapes: Sequence[Any]) -> None:
        self.path = path
        self._leaves, self._structure = jax.tree.flatten(list(shapes))
        sizes = [math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self._leaves]
        *self._offsets, self.size = np.cumsum([_PAGE, *(n + -n % _PAGE for n in sizes)]).tolist()
        types = [(leaf.shape, leaf.dtype.name) for leaf in self._leaves]
        self._identity = _MAGIC, VERSION, _digest(repr((sources, str(self._structure), types)))

    def map(self) -> mmap.mmap | None:
        """None unless it is sound. Reads it all only if it was touched since it last was sound."""
        if not self.path.is_file():
            return None
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size != self.size:
                return None
            *identity, checksum = _HEADER.unpack(file.read(_HEADER.size))
            if tuple(identity) != self._identity:
                return None
            stamp = self.path.with_suffix(".checked")
            if not (stamp.exists() and stamp.read_bytes() == _stamp(status)):
                file.seek(_PAGE)
                found = 0
                while chunk := file.read(1 << 20):
                    found = zlib.crc32(chunk, found)
                if found != checksum:
                    return None
                with contextlib.suppress(OSError):  # A read-only disk can still serve it.
                    _mark_checked(self.path)
            return mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)

    def arrays(self, pages: mmap.mmap) -> list[Any]:
        views = [
            np.frombuffer(pages, leaf.dtype, math.prod(leaf.shape), offset).reshape(leaf.shape)
            for leaf, offset in zip(self._leaves, self._offsets, strict=True)
        ]
        # On the CPU, `device_put` adopts aligned memory without a copy.
        return jax.tree.unflatten(self._structure, jax.device_put(views))

    def write(self, weights: Iterable[Any]) -> None:
        """The caller must hold the file's lock."""
        checksum = 0

        def parts() -> Iterator[np.ndarray]:
            nonlocal checksum
            yield np.zeros(_PAGE, np.uint8)
            for weight in weights:
                for leaf in jax.tree.leaves(weight):
                    values = np.asarray(leaf).reshape(-1).view(np.uint8)
                    for part in (values, np.zeros(-leaf.nbytes % _PAGE, np.uint8)):
                        checksum = zlib.crc32(part.data, checksum)
                        yield part

        with atomic_write(self.path) as partial, partial.open("wb") as file:
            if (free := shutil.disk_usage(self.path.parent).free) < self.size:
                raise OSError(f"only {free / 1e9:,.2f} GB of the disk is free")
            file.writelines(_in_blocks(parts()))
            file.seek(0)
            file.write(_HEADER.pack(*self._identity, checksum))
        _mark_checked(self.path)

    def lock(self, timeout: float = -1) -> filelock.BaseFileLock:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.path.with_suffix(".lock"), timeout)


def map_weights(
    path: Path, sources: str, shapes: Sequence[Any], convert: Callable[[int], Any]
) -> list[Any]:
    """Arrays of these `shapes` that lie in the file, which is first written unless it is sound.

    `sources` must change whenever `convert(i)`, which gives the values of `shapes[i]`, would.
    """
    file = WeightFile(path, sources, shapes)
    try:
        with file.lock():
            if (pages := file.map()) is None:
                file.write(map(convert, range(len(shapes))))
                pages = file.map()
            if pages is None:
                raise OSError("the file changed as soon as it was written")
    except OSError as error:
        raise SpecdecError(
            f"Cannot keep the offloaded weights in {path.parent}: {error}. Pass a writable folder "
            f"with {file.size / 1e9:,.2f} GB free as offload=."
        ) from error
    return file.arrays(pages)


def _in_blocks(parts: Iterable[np.ndarray]) -> Iterator[memoryview]:
    """Linux can cache a file in huge pages, and so map it in them, where they are written whole."""
    block, filled = np.empty(_BLOCK, np.uint8), 0
    for part in parts:
        while count := min(len(part), _BLOCK - filled):
            block[filled : filled + count], part = part[:count], part[count:]
            filled = (filled + count) % _BLOCK
            if filled == 0:
                yield block.data
    yield block[:filled].data


def _mark_checked(path: Path) -> None:
    # An earlier time, so that even a write within the same tick of the clock changes the stamp.
    status = path.stat()
    os.utime(path, (status.st_atime, status.st_mtime - 2))
    path.with_suffix(".checked").write_bytes(_stamp(path.stat()))


def _stamp(status: os.stat_result) -> bytes:
    return f"{VERSION} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}".encode()


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()
