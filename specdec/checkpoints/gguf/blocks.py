"""Reads llama.cpp's blocks of quantized weights as grids, without rounding anything."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from specdec.checkpoints.gguf.header import Entry
from specdec.checkpoints.tensors import ComputedTensor, QuantizedTensor, StoredTensor
from specdec.errors import SpecdecError
from specdec.ops.grids import Grid, GridFormat

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}

Parts = tuple[np.ndarray | None, ...]
"""Those of a `Grid`, with a row for each block."""


def stored_tensor(name: str, entry: Entry, rows: np.ndarray | None = None) -> StoredTensor:
    """The tensor, with its first axis in the order of `rows`."""
    kind, index = entry.type.name, slice(None) if rows is None else rows
    if kind in _FLOATS:
        plain = StoredTensor(entry.path, entry.offset, _FLOATS[kind], entry.shape)
        if rows is None:
            return plain
        return ComputedTensor(*dataclasses.astuple(plain), lambda: plain.read()[index])  # type: ignore[call-arg]
    block = np.zeros(gguf.GGML_QUANT_SIZES[entry.type][1], np.uint8)
    try:
        gguf.dequantize(block, entry.type)
    except NotImplementedError:
        raise SpecdecError(
            f"The tensor {name!r:.100} has type {kind}, which the gguf package cannot decode. Use "
            "another quantization, such as Q4_K_M."
        ) from None
    format, split = _GRIDS.get(kind, (None, None)) if len(entry.shape) == 2 else (None, None)
    raw = StoredTensor(entry.path, entry.offset, "uint8", (entry.nbytes,))

    def decode() -> Grid | np.ndarray:
        data = raw.read().reshape(*entry.shape[:-1], -1)[index]
        if format is None or split is None:
            return gguf.dequantize(data, entry.type)
        levels, *rest = split(data.reshape(-1, len(block)))
        parts: Any = (None if part is None else part.reshape(len(data), -1) for part in rest)
        return Grid(format, np.asarray(levels).view(np.int8).reshape(entry.shape), *parts)

    is_widened = format is None or kind.startswith("IQ")
    place = entry.path, entry.offset, "float32", entry.shape
    return QuantizedTensor(*place, kind, entry.nbytes, format, decode, is_widened)


def _fields(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    return np.split(blocks, np.cumsum(sizes), axis=1)


def _half(field: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(field).view(np.float16)


def _spread(field: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` of bytes holds `run` numbers in its lowest bits, and the next ones above."""
    runs = np.ascontiguousarray(field)
    if run % 8 == 0:  # Eight bytes at a time.
        runs, run = runs.view(np.uint64), run // 8
    mask = np.full(runs.itemsize, 2**bits - 1, np.uint8).view(runs.dtype)[0]
    runs = runs.reshape(len(field), -1, run)
    parts = np.stack([runs >> shift & mask for shift in range(0, 8, bits)], axis=2)
    return parts.reshape(len(field), -1).view(np.uint8)


def _q4_q5(blocks: np.ndarray, bits: int, has_bases: bool) -> Parts:
    scale, base, high, low = _fields(blocks, 2, 2 * has_bases, 4 * (bits - 4))
    levels = _spread(low, 4, 16)
    if bits == 5:
        levels |= np.unpackbits(high, axis=1, bitorder="little") * np.uint8(16)
    if has_bases:
        return levels, _half(scale), _half(base)
    return levels - np.uint8(2 ** (bits - 1)), _half(scale)


def _q8(blocks: np.ndarray) -> Parts:
    scale, levels = _fields(blocks, 2)
    return levels, _half(scale)


def _q2_k(blocks: np.ndarray) -> Parts:
    both, levels, scale, base = _fields(blocks, 16, 64, 2)
    steps, shifts = (both & 15).view(np.int8), (both >> 4).view(np.int8)
    return _spread(levels, 2, 32), _half(scale), -_half(base), steps, shifts


def _q3_k(blocks: np.ndarray) -> Parts:
    high, low, low_steps, high_steps, scale = _fields(blocks, 32, 64, 8, 4)
    levels = (_spread(low, 2, 32) | _spread(high, 1, 32) * np.uint8(4)) - np.uint8(4)
    steps = _spread(low_steps, 4, 8) | _spread(high_steps, 2, 4) << 4
    return levels, _half(scale), None, steps.view(np.int8) - 32


def _q4_q5_k(blocks: np.ndarray, bits: int) -> Parts:
    scale, base, steps, shifts, rest, high, low = _fields(blocks, 2, 2, 4, 4, 4, 32 * (bits - 4))
    levels = _spread(low, 4, 32)
    if bits == 5:
        levels |= _spread(high, 1, 32) * np.uint8(16)

    def six_bits(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return np.concatenate([first & 63, last | first >> 6 << 4], axis=1).view(np.int8)

    return (
        levels,
        _half(scale),
        -_half(base),
        six_bits(steps, rest & 15),
        six_bits(shifts, rest >> 4),
    )


def _q6_k(blocks: np.ndarray) -> Parts:
    low, high, steps, scale = _fields(blocks, 128, 64, 16)
    levels = (_spread(low, 4, 64) | _spread(high, 2, 32) * np.uint8(16)) - np.uint8(32)
    return levels, _half(scale), None, steps.view(np.int8)


def _iq4_levels(codes: np.ndarray) -> np.ndarray:
    return np.array(gguf.quants.IQ4_NL.kvalues, np.int8)[_spread(codes, 4, 16)]


def _iq4_nl(blocks: np.ndarray) -> Parts:
    scale, codes = _fields(blocks, 2)
    return _iq4_levels(codes), _half(scale)


def _iq4_xs(blocks: np.ndarray) -> Parts:
    scale, high, low, codes = _fields(blocks, 2, 2, 4)
    steps = _spread(low, 4, 1) | _spread(high, 2, 1) << 4
    return _iq4_levels(codes), _half(scale), None, steps.view(np.int8) - 32


_FLAT = functools.partial(GridFormat, span=32, group=32)
_NESTED = functools.partial(GridFormat, span=256, has_steps=True)
_AFFINE = functools.partial(_NESTED, has_bases=True, has_shifts=True)
_GRIDS: dict[str, tuple[GridFormat, Callable[[np.ndarray], Parts]]] = {
    "Q4_0": (_FLAT(-8, 7), lambda blocks: _q4_q5(blocks, 4, False)),
    "Q4_1": (_FLAT(0, 15, has_bases=True), lambda blocks: _q4_q5(blocks, 4, True)),
    "Q5_0": (_FLAT(-16, 15), lambda blocks: _q4_q5(blocks, 5, False)),
    "Q5_1": (_FLAT(0, 31, has_bases=True), lambda blocks: _q4_q5(blocks, 5, True)),
    "Q8_0": (_FLAT(-128, 127), _q8),
    "Q2_K": (_AFFINE(0, 3, group=16), _q2_k),
    "Q3_K": (_NESTED(-4, 3, group=16), _q3_k),
    "Q4_K": (_AFFINE(0, 15, group=32), lambda blocks: _q4_q5_k(blocks, 4)),
    "Q5_K": (_AFFINE(0, 31, group=32), lambda blocks: _q4_q5_k(blocks, 5)),
    "Q6_K": (_NESTED(-32, 31, group=16), _q6_k),
    "IQ4_NL": (_FLAT(-128, 127), _iq4_nl),
    "IQ4_XS": (_NESTED(-128, 127, group=32), _iq4_xs),
}
