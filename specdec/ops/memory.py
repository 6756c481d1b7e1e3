"""Host memory for weights: aligned, so that JAX adopts it without a copy, and on huge pages."""

import math
import threading
from typing import Any

import numpy as np

_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB = 32 << 20


class _Slabs:
    """Cuts small arrays out of large ones, since NumPy asks for huge pages only for large arrays.

    A slab is freed with the last array that was cut from it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        with self._lock:
            if size > self._rest.size:
                self._rest = _aligned(_SLAB, _HUGE_PAGE)
            taken, self._rest = self._rest[:size], self._rest[-(-size // _LINE) * _LINE :]
        return taken


_slabs = _Slabs()


def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE // 32:
        raw = _aligned(size, _LINE)
    elif size < 2 * _HUGE_PAGE:
        raw = _slabs.take(size)
    else:
        raw = _aligned(size, _HUGE_PAGE)
    return raw.view(dtype).reshape(shape)


def _aligned(size: int, alignment: int) -> np.ndarray:
    raw = np.empty(size + alignment, np.uint8)
    offset = -raw.ctypes.data % alignment
    return raw[offset : offset + size]
