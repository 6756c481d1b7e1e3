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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from specdec.errors import SpecdecError
from specdec.io.compilation import cache_folder
from specdec.io.files import atomic_write

VERSION = 1
_MAGIC = b"specdecW"
_HEADER = struct.Struct("<8sI32sI")
_PAGE = 4096


def file_for(folder: str | os.PathLike[str] | None, identity: str) -> Path:
    """Where the weights of one checkpoint at one precision are kept."""
    base = cache_folder("offload") if folder is None else Path(folder).expanduser()
    return base / f"{_digest(identity).hex()[:32]}.weights"


def map_weights(
    path: Path, sources: str, shapes: Sequence[Any], convert: Callable[[int], Any]
) -> list[Any]:
    """Arrays of these `shapes` that lie in the file, which is first written unless it is sound.

    `sources` must change whenever `convert(i)`, which gives the values of `shapes[i]`, would.
    """
    leaves, structure = jax.tree.flatten(list(shapes))
    sizes = [math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves]
    *offsets, size = np.cumsum([_PAGE, *(n + -n % _PAGE for n in sizes)]).tolist()
    key = _digest(repr((sources, str(structure), [(x.shape, x.dtype.name) for x in leaves])))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_suffix(".lock")):
            if not _is_sound(path, key, size):
                _write(path, key, size, map(convert, range(len(shapes))))
            with path.open("rb") as file:
                pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    except OSError as error:
        raise SpecdecError(
            f"Cannot keep the offloaded weights in {path.parent}: {error}. Pass a writable folder "
            f"with {size / 1e9:,.2f} GB free as offload=."
        ) from error
    views = [
        np.frombuffer(pages, leaf.dtype, math.prod(leaf.shape), offset).reshape(leaf.shape)
        for leaf, offset in zip(leaves, offsets, strict=True)
    ]
    # On the CPU, `device_put` adopts aligned memory without a copy.
    return jax.tree.unflatten(structure, jax.device_put(views))


def _is_sound(path: Path, key: bytes, size: int) -> bool:
    """Reads the whole file only if it has been touched since it was last found sound."""
    if not path.is_file() or path.stat().st_size != size:
        return False
    with path.open("rb") as file:
        *identity, checksum = _HEADER.unpack(file.read(_HEADER.size))
        if identity != [_MAGIC, VERSION, key]:
            return False
        with contextlib.suppress(FileNotFoundError):
            if path.with_suffix(".checked").read_bytes() == _stamp(path):
                return True
        file.seek(_PAGE)
        found = 0
        while chunk := file.read(1 << 20):
            found = zlib.crc32(chunk, found)
    if found == checksum:
        _mark_checked(path)
    return found == checksum


def _write(path: Path, key: bytes, size: int, weights: Iterator[Any]) -> None:
    path.with_suffix(".partial").unlink(missing_ok=True)  # Left by a killed specdec 0.1.
    with atomic_write(path) as partial, partial.open("wb") as file:
        if (free := shutil.disk_usage(path.parent).free) < size:
            raise OSError(f"only {free / 1e9:,.2f} GB of the disk is free")
        file.seek(_PAGE)
        checksum = 0
        for weight in weights:
            for leaf in jax.tree.leaves(weight):
                for part in (leaf.reshape(-1).view(np.uint8), bytes(-leaf.nbytes % _PAGE)):
                    file.write(part)
                    checksum = zlib.crc32(part, checksum)
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, VERSION, key, checksum))
    _mark_checked(path)


def _mark_checked(path: Path) -> None:
    # An earlier time, so that even a write within the same tick of the clock changes the stamp.
    status = path.stat()
    os.utime(path, (status.st_atime, status.st_mtime - 2))
    path.with_suffix(".checked").write_bytes(_stamp(path))


def _stamp(path: Path) -> bytes:
    status = path.stat()
    return f"{VERSION} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}".encode()


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogateescape")).digest()
