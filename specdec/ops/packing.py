"""Turns a checkpoint's matrix into a `Weight`, a few rows at a time and on every core."""

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specdec.errors import SpecdecError
from specdec.limits import thread_count
from specdec.ops import native as kernels
from specdec.ops.memory import allocate
from specdec.ops.weights import FORMATS, GROUP, PANEL, STRIP, Packed, Quantized, Weight

# In the order of `Source` in cpu/kernels.h.
_SOURCES = (np.dtype(np.float32), np.dtype(jnp.bfloat16), np.dtype(np.float16))
# The int4 levels tried for a group's largest weight, as in cpu/pack.h. -8 is the lowest stored.
_INT4_PEAKS = (-8.0, -7.0, -7.5, -8.5, -9.0)
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)  # Codes 8 to 15 are their negatives.
_ELEMENTS_PER_TASK = 1 << 18


def make_weight(matrix: np.ndarray, format: str, *, native: bool) -> Weight:
    """Converts `matrix[N, K]`, outputs first, to a weight of shape `(K, N)`.

    The leaves are NumPy arrays that `jax.device_put` adopts on the CPU without a copy.
    """
    _check_format(format)
    if matrix.ndim != 2 or matrix.size == 0 or matrix.dtype not in _SOURCES:
        raise SpecdecError(
            "A weight must be a non-empty matrix of float32, bfloat16 or float16, not "
            f"{matrix.dtype}{list(matrix.shape)}."
        )
    if native:
        return _pack(matrix, format)
    return (_quantize if FORMATS[format].is_quantized else _transpose)(matrix, format)


def make_stack(
    count: int, matrix: Callable[[int], np.ndarray], format: str, *, native: bool
) -> Weight:
    """The weights of `matrix(0)`, `matrix(1)`, ... along a new leading axis of every leaf.

    Only one of the matrices is held at a time.
    """
    for index in range(count):
        weight = make_weight(matrix(index), format, native=native)
        if index == 0:
            stack = jax.tree.map(lambda leaf: allocate((count, *leaf.shape), leaf.dtype), weight)
        for target, leaf in zip(jax.tree.leaves(stack), jax.tree.leaves(weight), strict=True):
            target[index] = leaf
    return stack


def decode_mxfp4(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """The exact bfloat16 `[N, K]` of the bytes `blocks[N, K / 32, 16]` and `scales[N, K / 32]`."""
    pairs = _mxfp4_pairs().take(scales[..., None].astype(np.uint16) << 8 | blocks)
    return pairs.view(jnp.bfloat16).reshape(len(blocks), -1)


@functools.cache
def _mxfp4_pairs() -> np.ndarray:
    """For each scale and each byte, the byte's two numbers as one word. Scale 255 means NaN."""
    values, byte = np.concatenate([_E2M1, -_E2M1]), np.arange(256)
    scales = np.append(2.0 ** np.arange(-127, 128), np.nan)
    pairs = scales[:, None, None] * np.stack([values[byte & 15], values[byte >> 4]], axis=-1)
    with np.errstate(over="ignore"):
        return pairs.astype(jnp.bfloat16).view(np.uint32).ravel()


def weight_bytes(n: int, k: int, format: str) -> int:
    """The memory for `n` outputs by `k` inputs: exact when packed, close in the XLA forms."""
    _check_format(format)
    return 4 * int(np.prod(_packed_shape(n, k, format)))


def abstract_weight(n: int, k: int, format: str, *, native: bool) -> Any:
    """The shapes of what `make_weight` returns for `n` outputs by `k` inputs."""
    shaped: Any = jax.ShapeDtypeStruct
    if native:
        return Packed(shaped(_packed_shape(n, k, format), np.uint32), format, (k, n))
    if not FORMATS[format].is_quantized:
        return shaped((k, n), jnp.dtype(format))
    groups = -(-k // GROUP)
    values = shaped(*_values_layout(n, groups, format))
    return Quantized(values, shaped((groups, n), np.float32), format, k)


def _check_format(format: str) -> None:
    if format not in FORMATS:
        raise SpecdecError(
            f"Unknown weight format {format!r:.60}. Use one of {', '.join(FORMATS)}."
        )


def _packed_shape(n: int, k: int, format: str) -> tuple[int, int, int]:
    lines = -(-k // STRIP) * FORMATS[format].strip_lines + FORMATS[format].end_lines
    return -(-n // PANEL), lines, PANEL


def _values_layout(n: int, groups: int, format: str) -> tuple[tuple[int, int], np.dtype]:
    """The shape and type of `Quantized.values`."""
    bits = FORMATS[format].bits
    dtype = np.dtype(f"int{max(bits, 8)}")
    return (groups * GROUP * bits // (8 * dtype.itemsize), n), dtype


def _pack(matrix: np.ndarray, format: str) -> Packed:
    n, k = matrix.shape
    panels: Any = allocate(_packed_shape(n, k, format), np.uint32)
    pack, isa = kernels.library().specdec_pack, kernels.isa_index()

    def convert(rows: slice) -> None:
        part = matrix[rows]
        numbers = (
            *part.shape,
            *part.strides,
            _SOURCES.index(part.dtype),
            list(FORMATS).index(format),
        )
        pack(
            ctypes.c_void_p(part.ctypes.data),
            ctypes.c_void_p(panels[rows.start // PANEL].ctypes.data),
            *map(ctypes.c_int64, (*numbers, isa)),
        )

    # Long tasks, so that two threads seldom fault in the same huge page.
    _for_each_part(convert, matrix, 8 * _ELEMENTS_PER_TASK)
    return Packed(panels, format, (k, n))


def _transpose(matrix: np.ndarray, format: str) -> Any:
    result = allocate(matrix.shape[::-1], jnp.dtype(format))
    bits = np.dtype(f"uint{FORMATS[format].bits}")  # NumPy moves integers faster than bfloat16.

    def convert(rows: slice) -> None:
        _copy_transposed(result.view(bits), rows, matrix[rows].astype(result.dtype).view(bits))

    _for_each_part(convert, matrix, _ELEMENTS_PER_TASK)
    return result


def _quantize(matrix: np.ndarray, format: str) -> Quantized:
    n, k = matrix.shape
    groups = -(-k // GROUP)
    values: Any = allocate(*_values_layout(n, groups, format))
    scales: Any = allocate((groups, n), np.float32)

    def convert(rows: slice) -> None:
        part = matrix[rows].astype(np.float32)
        padded = np.zeros((groups * GROUP, len(part)), np.float32)
        _copy_transposed(padded[:k], slice(None), part)
        levels, scales[:, rows] = _ROUNDINGS[format](padded.reshape(groups, GROUP, -1))
        levels = levels.astype(values.dtype).reshape(padded.shape)
        is_paired = FORMATS[format].bits == 4
        values[:, rows] = levels[::2] & 15 | levels[1::2] << 4 if is_paired else levels

    _for_each_part(convert, matrix, _ELEMENTS_PER_TASK)
    return Quantized(values, scales, format, k)


def _round_to_peak(groups: np.ndarray, peak: int) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(groups).max(axis=1) / peak
    return _levels(groups, scales, -peak, peak), scales


def _round_int4(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tries several grids for each group, and keeps the one with the least squared error."""
    high, low = groups.max(axis=1), groups.min(axis=1)
    peak = np.where(high > -low, high, low)
    best_gain, best_scales = np.zeros_like(peak), np.zeros_like(peak)
    for level in _INT4_PEAKS:
        levels = _levels(groups, peak / level, -8, 7)
        overlap = (levels * groups).sum(axis=1)
        scales = overlap / np.maximum((levels * levels).sum(axis=1), 1)
        best_scales = np.where(scales * overlap > best_gain, scales, best_scales)
        best_gain = np.maximum(scales * overlap, best_gain)
    return _levels(groups, best_scales, -8, 7), best_scales


def _round_mxfp4(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With a power of two that puts the peak in [4, 8), MXFP4 weights stay as they are."""
    sizes = np.abs(groups)
    peaks = sizes.max(axis=1)
    scales = np.where(np.isfinite(peaks), np.ldexp(np.float32(1), np.frexp(peaks)[1] - 3), np.nan)
    codes = np.signbit(groups) * np.int8(8)
    for midpoint in (_E2M1[:-1] + _E2M1[1:]) / 2:
        codes += sizes > midpoint * scales[:, None]
    return codes, scales


_ROUNDINGS: dict[str, Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "int16": functools.partial(_round_to_peak, peak=32767),
    "int8": functools.partial(_round_to_peak, peak=127),
    "int4": _round_int4,
    "mxfp4": _round_mxfp4,
}


def _levels(groups: np.ndarray, scales: np.ndarray, low: int, high: int) -> np.ndarray:
    levels = groups / np.where(scales == 0, 1, scales)[:, None]
    return np.clip(np.rint(levels, out=levels), low, high, out=levels)


def _copy_transposed(target: np.ndarray, columns: slice, source: np.ndarray) -> None:
    # Compact copies of narrow bands stay in the first-level cache while they are transposed.
    band = max(64, 8192 // len(source))
    for first in range(0, source.shape[1], band):
        target[first : first + band, columns] = source[:, first : first + band].copy().T


def _for_each_part(convert: Callable[[slice], None], matrix: np.ndarray, elements: int) -> None:
    """Calls `convert` on slices of whole panels that have about `elements` weights each."""
    step = max(1, elements // (PANEL * matrix.shape[1])) * PANEL
    parts = [slice(first, first + step) for first in range(0, len(matrix), step)]
    if len(parts) == 1:
        convert(parts[0])
        return
    with ThreadPoolExecutor(min(thread_count(), 16)) as pool:
        list(pool.map(convert, parts))
