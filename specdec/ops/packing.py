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
from specdec.ops.grids import GROUP, Grid, GridFormat, as_floats, common_format, packed_words
from specdec.ops.memory import allocate
from specdec.ops.weights import (
    FORMATS,
    PANEL,
    STRIP,
    Affine,
    Format,
    Packed,
    Quantized,
    Weight,
    kernel_code,
    panel_lines,
    traits,
)

# In the order of `Source` in cpu/kernels.h.
_SOURCES = (np.dtype(np.float32), np.dtype(jnp.bfloat16), np.dtype(np.float16))
_REFITS = 3
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)  # Codes 8 to 15 are their negatives.
_ELEMENTS_PER_TASK = 1 << 18


def make_weight(matrix: np.ndarray | Grid, format: Format, *, native: bool) -> Weight:
    """Converts `matrix[N, K]`, outputs first, to a weight of shape `(K, N)`.

    The leaves are NumPy arrays that `jax.device_put` adopts on the CPU without a copy. A
    `GridFormat` takes only a `Grid` that it holds, and keeps its values.
    """
    if isinstance(format, GridFormat):
        if not (isinstance(matrix, Grid) and common_format([matrix.format, format]) == format):
            raise SpecdecError(f"The matrix does not lie on a grid of {format}.")
        return (_pack_grid if native else _transpose_grid)(matrix, format)
    _check_format(format)
    matrix = as_floats(matrix)
    if matrix.ndim != 2 or matrix.size == 0 or matrix.dtype not in _SOURCES:
        raise SpecdecError(
            "A weight must be a non-empty matrix of float32, bfloat16 or float16, not "
            f"{matrix.dtype}{list(matrix.shape)}."
        )
    if native:
        return _pack(matrix, format)
    return (_quantize if FORMATS[format].is_quantized else _transpose)(matrix, format)


def make_stack(
    count: int, matrix: Callable[[int], np.ndarray | Grid], format: Format, *, native: bool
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


def weight_bytes(n: int, k: int, format: Format) -> int:
    """The memory for `n` outputs by `k` inputs: exact when packed, close in the XLA forms."""
    _check_format(format)
    return 4 * int(np.prod(_packed_shape(n, k, format)))


def abstract_weight(n: int, k: int, format: Format, *, native: bool) -> Any:
    """The shapes of what `make_weight` returns for `n` outputs by `k` inputs."""
    shaped: Any = jax.ShapeDtypeStruct
    if native:
        return Packed(shaped(_packed_shape(n, k, format), np.uint32), format, (k, n))
    if isinstance(format, str) and not FORMATS[format].is_quantized:
        return shaped((k, n), jnp.dtype(format))
    padded, bits = k + -k % GROUP, traits(format).bits
    values = shaped((padded // (1 + (bits <= 4)), n), np.int16 if bits == 16 else np.int8)
    if isinstance(format, GridFormat):
        scales, is_affine = shaped((padded // format.run, n), np.float32), format.has_bases
    else:
        is_affine = FORMATS[format].is_stepped
        scales = shaped((padded // GROUP, n), jnp.bfloat16 if is_affine else np.float32)
    if is_affine:
        return Affine(values, scales, format, k, scales)
    return Quantized(values, scales, format, k)


def _check_format(format: Format) -> None:
    if not isinstance(format, GridFormat) and format not in FORMATS:
        raise SpecdecError(
            f"Unknown weight format {format!r:.60}. Use one of {', '.join(FORMATS)}."
        )


def _packed_shape(n: int, k: int, format: Format) -> tuple[int, int, int]:
    return -(-n // PANEL), panel_lines(format, k), PANEL


def _pack_grid(grid: Grid, format: GridFormat) -> Packed:
    n, k = grid.shape
    panels: Any = allocate(_packed_shape(n, k, format), np.uint32)

    def convert(rows: slice) -> None:
        words = packed_words(grid.rows(rows).recast(format), k + -k % STRIP)
        words = np.pad(words, ((0, -len(words) % PANEL), (0, 0))) if len(words) % PANEL else words
        own = panels[rows.start // PANEL : rows.stop // PANEL]
        own[:] = words.reshape(len(own), PANEL, -1).swapaxes(1, 2)

    _for_each_part(convert, grid.levels, 4 * _ELEMENTS_PER_TASK)
    return Packed(panels, format, (k, n))


def _transpose_grid(grid: Grid, format: GridFormat) -> Quantized:
    def parts(rows: slice, padded: int) -> tuple[np.ndarray, ...]:
        own = grid.rows(rows).recast(format)
        levels = np.zeros((padded, len(own.levels)), np.int8)
        _copy_transposed(levels[: own.shape[1]], slice(None), own.levels)
        missing = (0, (padded - own.shape[1]) // format.run), (0, 0)
        factors = (np.pad(each.T, missing) for each in own.factors() if each is not None)
        return levels + np.int8(format.zero if format.bits <= 4 else 0), *factors

    return _fill(grid.levels, format, parts)


def _pack(matrix: np.ndarray, format: str) -> Packed:
    n, k = matrix.shape
    panels: Any = allocate(_packed_shape(n, k, format), np.uint32)
    pack, isa = kernels.library().specdec_pack, kernels.isa_index()
    code = kernel_code(format)

    def convert(rows: slice) -> None:
        part = matrix[rows]
        numbers = *part.shape, *part.strides, _SOURCES.index(part.dtype), isa
        pack(
            ctypes.c_void_p(part.ctypes.data),
            ctypes.c_void_p(panels[rows.start // PANEL].ctypes.data),
            *map(ctypes.c_int64, numbers),
            ctypes.c_void_p(code.ctypes.data),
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
    def parts(rows: slice, padded: int) -> tuple[np.ndarray, ...]:
        part = matrix[rows].astype(np.float32)
        inputs = np.zeros((padded, len(part)), np.float32)
        _copy_transposed(inputs[: part.shape[1]], slice(None), part)
        levels, *factors = _ROUNDINGS[format](inputs.reshape(-1, GROUP, len(part)))
        return levels.reshape(inputs.shape), *factors

    return _fill(matrix, format, parts)


def _fill(
    matrix: np.ndarray, format: Format, parts: Callable[[slice, int], tuple[np.ndarray, ...]]
) -> Quantized:
    """The XLA form. For some rows and their padded inputs, `parts` gives what each leaf holds."""
    n, k = matrix.shape
    shapes = abstract_weight(n, k, format, native=False)
    weight = jax.tree.map(lambda leaf: allocate(leaf.shape, leaf.dtype), shapes)

    def convert(rows: slice) -> None:
        levels, *factors = parts(rows, k + -k % GROUP)
        levels = levels.astype(weight.values.dtype)
        values = levels[::2] | levels[1::2] << 4 if traits(format).bits <= 4 else levels
        for leaf, part in zip(jax.tree.leaves(weight), (values, *factors), strict=True):
            leaf[:, rows] = part

    _for_each_part(convert, matrix, _ELEMENTS_PER_TASK)
    return weight


def _round_to_peak(groups: np.ndarray, peak: int) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(groups).max(axis=1) / peak
    return _levels(groups, scales, -peak, peak), scales


def _round_affine(groups: np.ndarray, top: int) -> tuple[np.ndarray, ...]:
    """Spans each group, and then fits the line to the levels and the levels to the line in turn."""
    offsets, mean = groups.min(axis=1), groups.mean(axis=1)
    scales = (groups.max(axis=1) - offsets) / top
    for _ in range(_REFITS):
        levels = _levels(groups - offsets[:, None], scales, 0, top)
        middle = levels.mean(axis=1)
        levels -= middle[:, None]
        scales = (levels * groups).sum(axis=1) / np.maximum((levels * levels).sum(axis=1), 0.5)
        offsets = mean - scales * middle
    scales, offsets = (each.astype(jnp.bfloat16).astype(np.float32) for each in (scales, offsets))
    return _levels(groups - offsets[:, None], scales, 0, top), scales, offsets


def _round_mxfp4(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With a power of two that puts the peak in [4, 8), MXFP4 weights stay as they are."""
    sizes = np.abs(groups)
    peaks = sizes.max(axis=1)
    scales = np.where(np.isfinite(peaks), np.ldexp(np.float32(1), np.frexp(peaks)[1] - 3), np.nan)
    codes = np.signbit(groups) * np.int8(8)
    for midpoint in (_E2M1[:-1] + _E2M1[1:]) / 2:
        codes += sizes > midpoint * scales[:, None]
    return codes, scales


_ROUNDINGS: dict[str, Callable[[np.ndarray], tuple[np.ndarray, ...]]] = {
    "int16": functools.partial(_round_to_peak, peak=32767),
    "int8": functools.partial(_round_to_peak, peak=127),
    **{f"int{bits}": functools.partial(_round_affine, top=2**bits - 1) for bits in (4, 5, 6)},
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
