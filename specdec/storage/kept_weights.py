"""Keeps converted weights in the user's cache, so that a later launch only has to map them."""

import contextlib
import math
import mmap
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from specdec.errors import SpecdecError
from specdec.storage import keys, store
from specdec.storage.offload import WeightFile, file_for

_DEFAULT_GB = 20.0
_SPARE_BYTES = 5e9
"""A copy is not written unless this much of the disk stays free."""
_FEWEST_BYTES = 32 << 20
"""Smaller models are converted in a moment."""
_CONVERTING_CODE = ("checkpoints", "models", "ops")

_writing = threading.Lock()
"""One file at a time, so that each sees the size of the one before."""


def map_or_read(
    name: str, version: str, shapes: Sequence[Any], read: Callable[[], list[Any]]
) -> list[Any]:
    """The kept arrays, or else those of `read`, which a thread then writes for the next launch."""
    limit, path = _limit(), file_for(store.cache_folder("weights"), name)
    try:
        file = WeightFile(path, f"{version} {keys.code_digest(*_CONVERTING_CODE)}", shapes)
    except keys.NoKeyError:
        return read()
    if not _FEWEST_BYTES <= file.size <= limit:
        return read()
    pages = None
    with contextlib.suppress(OSError):
        if (pages := file.map()) is not None:
            if hasattr(mmap, "MADV_HUGEPAGE"):  # For what has to be read from the disk again.
                with contextlib.suppress(OSError):
                    pages.madvise(mmap.MADV_HUGEPAGE)
            os.utime(path.with_suffix(".checked"))  # Its last use.
    if pages is not None:
        # Page faults in the first pass would be taken for its cost, and kept among the timings.
        np.frombuffer(pages, np.uint8)[:: mmap.PAGESIZE].max()
        return file.arrays(pages)
    arrays = read()
    # A first launch goes on to compile, which leaves a core idle. Python waits for it at exit.
    threading.Thread(target=_keep, args=(file, arrays, limit), name="specdec-weights").start()
    return arrays


def _keep(file: WeightFile, arrays: list[Any], limit: float) -> None:
    def when_idle() -> Iterator[Any]:
        for array in arrays:
            store.MAY_WORK.wait()
            yield array

    folder = file.path.parent
    # If another process holds the lock, it is writing the same file. That too is an `OSError`.
    with contextlib.suppress(OSError), file.lock(timeout=0), _writing:
        if file.map() is None:
            file.path.unlink(missing_ok=True)
            store.evict(folder, limit - file.size)
            if shutil.disk_usage(folder).free >= file.size + _SPARE_BYTES:
                file.write(when_idle())


def _limit() -> float:
    text = os.environ.get("SPECDEC_WEIGHTS_GB", "").strip()
    with contextlib.suppress(ValueError):
        if 0 <= (gigabytes := float(text or _DEFAULT_GB)) < math.inf:
            return gigabytes * 1e9
    raise SpecdecError(f"SPECDEC_WEIGHTS_GB is {text!r:.60}. Unset it, or use a number such as 20.")
