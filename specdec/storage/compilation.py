"""The persistent compilation cache."""

import contextlib
import importlib
import os
import sys
import time
import warnings
from pathlib import Path

import jax

from specdec.errors import check_type
from specdec.storage.store import cache_folder

_MOST_BYTES = 2**30
_STAMP = ".specdec-checked"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def cache_compilations(folder: str | os.PathLike[str] | None = None) -> None:
    """Keeps compiled programs on disk, so that later processes start quickly.

    By default they go where JAX is already set to put them, or else to `specdec/xla` in the user's
    cache folder. The `specdec` command calls this. A folder that cannot be written only warns.
    With several hosts there is no default: name a folder that they all share.

    Damaged entries are deleted, so that they are compiled and stored again. Beyond 1 GiB, the least
    recently used entries are dropped; `JAX_COMPILATION_CACHE_MAX_SIZE` sets another limit. A folder
    that JAX was already set to may be shared with other programs, and keeps JAX's own limit.
    """
    check_type("folder", folder, str | os.PathLike | None, "a path")
    configured = jax.config.values["jax_compilation_cache_dir"]
    if not (folder or configured) and jax.distributed.is_initialized():
        return  # See `join_hosts`.
    path = os.path.expanduser(folder) if folder else str(configured or cache_folder("xla"))
    if "://" not in path:
        try:
            Path(path).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            warnings.warn(f"Compiled programs will not be kept: {error}", stacklevel=2)
            return
        # A folder that is read-only can still serve its entries, though not under a lock.
        with contextlib.suppress(OSError):
            _repair(Path(path))
            if path != configured and jax.config.values["jax_compilation_cache_max_size"] == -1:
                jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
    jax.config.update("jax_compilation_cache_dir", path)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _repair(folder: Path) -> None:
    """JAX writes an entry in place and never replaces one, so a torn entry would stay for ever."""
    stamp, started = folder / _STAMP, time.time_ns()
    checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
    for entry in folder.glob("*-cache"):
        last_use = entry.with_name(entry.name.removesuffix("cache") + "atime")
        with contextlib.suppress(FileNotFoundError):  # Another process has evicted it.
            status = entry.stat()
            if not entry.is_file():
                continue
            if status.st_ctime_ns >= checked and not _is_whole(entry.read_bytes()):
                entry.unlink()
                last_use.unlink()
            elif not last_use.exists():  # Without this file, JAX's eviction fails.
                last_use.write_bytes(status.st_mtime_ns.to_bytes(8, "little"))
    stamp.touch()
    # A file system's clock is coarser than this one.
    os.utime(stamp, ns=(started - 10**9,) * 2)


def _is_whole(entry: bytes) -> bool:
    """JAX compresses with zstd where it can import that, and otherwise with zlib."""
    zstd = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard"
    try:
        importlib.import_module(zstd if entry.startswith(_ZSTD_MAGIC) else "zlib").decompress(entry)
    except Exception:  # Each library has its own error. Without zstd, JAX cannot read that either.
        return False
    return True
