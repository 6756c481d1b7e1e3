"""Matrices that were quantized elsewhere, as integer levels on a grouped, affine grid.

    weight = scale * step * level + base * shift

A span of inputs shares a scale and a base, which are floats. A group within it shares a step and a
shift, which are bytes. llama.cpp's types, AWQ, GPTQ and compressed-tensors are all special cases.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

GROUP = 32  # The most inputs that share a scale of the activations, or one in the XLA form.
BLOCK = 256  # Inputs that share a header in the native form.
_WIDTHS = (2, 3, 4, 5, 6, 8)


@dataclasses.dataclass(frozen=True)
class GridFormat:
    """Which parts a grid has. Missing steps and shifts are 1, and missing bases 0."""

    low: int
    high: int
    """The range of the levels, which has 0 in it and fits a signed byte."""
    span: int
    group: int
    """Powers of two, with `16 <= group <= span <= 256`."""
    has_bases: bool = False
    has_steps: bool = False
    has_shifts: bool = False
    is_wide: bool = False
    """Scales and bases need float32. Otherwise float16 holds them."""
    is_fp8: bool = False
    """A level is the bits of an E4M3 number. Only `FP8` is such a format."""

    @property
    def bits(self) -> int:
        return next(bits for bits in _WIDTHS if self.high - self.low < 2**bits)

    @property
    def zero(self) -> int:
        """What makes a level unsigned."""
        return 0 if self.is_fp8 else 128 if self.bits == 8 else -self.low

    @property
    def run(self) -> int:
        """The inputs whose products are summed before they are scaled."""
        return min(self.group, GROUP)

    @property
    def block(self) -> int:
        return self.span if self.is_fp8 else BLOCK

    @property
    def header(self) -> tuple[int, int, int]:
        """The words that a block's floats, steps and shifts take in the native form."""
        floats = self.block // self.span * (1 + self.has_bases)
        words = -(-self.block // self.group // 4)
        return -(-floats // (2 - self.is_wide)), words * self.has_steps, words * self.has_shifts


FP8 = GridFormat(-128, 127, span=64, group=64, is_wide=True, is_fp8=True)


def common_format(formats: Iterable[GridFormat | None]) -> GridFormat | None:
    """The smallest format that holds grids of all these, if there is one."""
    given = set(formats)
    if len(given) == 1:
        return given.pop()
    grids = [each for each in given if each and not each.is_fp8]
    if len(grids) < len(given):
        return None
    lows, highs, spans, groups, *flags = zip(*map(dataclasses.astuple, grids), strict=True)
    return GridFormat(min(lows), max(highs), min(spans), min(groups), *map(any, flags))


@dataclasses.dataclass(frozen=True)
class Grid:
    """A matrix `[outputs, inputs]` on the host. Every part has a row for each output."""

    format: GridFormat
    levels: np.ndarray
    scales: np.ndarray
    bases: np.ndarray | None = None
    steps: np.ndarray | None = None
    shifts: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels.shape

    @property
    def parts(self) -> tuple[np.ndarray | None, ...]:
        return self.levels, self.scales, self.bases, self.steps, self.shifts

    @classmethod
    def concatenate(cls, grids: Sequence["Grid"], format: GridFormat) -> "Grid":
        if len(grids) == 1:
            return grids[0].recast(format)
        parts = zip(*(grid.recast(format).parts for grid in grids), strict=True)
        return cls(format, *(None if p[0] is None else np.concatenate(p) for p in parts))  # type: ignore[arg-type]

    def rows(self, index: slice | np.ndarray) -> "Grid":
        return Grid(self.format, *(None if p is None else p[index] for p in self.parts))  # type: ignore[arg-type]

    def columns(self, index: np.ndarray) -> "Grid | np.ndarray":
        """Some of the inputs: as floats, if they do not keep their groups."""
        run = self.format.run
        if not keeps_runs(index, run):
            return self.dequantize()[:, index]
        fine = self.recast(dataclasses.replace(self.format, span=run, group=run))
        rest = (None if p is None else p[:, index[::run] // run] for p in fine.parts[1:])
        return Grid(fine.format, self.levels[:, index], *rest)  # type: ignore[arg-type]

    def cleared(self, axis: int, where: np.ndarray) -> "Grid":
        """With zeros in the marked rows, or in the marked runs of what `columns` gave."""
        where = where[:: self.format.run] if axis else where[:, None]
        bases = None if self.bases is None else np.where(where, 0, self.bases)
        return dataclasses.replace(self, scales=np.where(where, 0, self.scales), bases=bases)

    def recast(self, format: GridFormat) -> "Grid":
        """The same weights in a format that holds this one."""
        if format == self.format:
            return self
        (outputs, inputs), old = self.shape, self.format

        def finer(
            part: np.ndarray | None, before: int, after: int, usual: np.generic
        ) -> np.ndarray:
            count = -(-inputs // after)
            if part is None:
                return np.full((outputs, count), usual)
            return np.repeat(part, before // after, axis=1)[:, :count]

        floats, whole = (
            (old.span, format.span, np.float32(0)),
            (old.group, format.group, np.int8(1)),
        )
        return Grid(
            format,
            self.levels,
            finer(self.scales, *floats),
            finer(self.bases, *floats) if format.has_bases else None,
            finer(self.steps, *whole) if format.has_steps else None,
            finer(self.shifts, *whole) if format.has_shifts else None,
        )

    def factors(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Each run's `scale * step`, and its `base * shift`, in float32."""
        run = self.format.run
        fine = self.recast(dataclasses.replace(self.format, span=run, group=run))

        def product(floats: np.ndarray, whole: np.ndarray | None) -> np.ndarray:
            return floats.astype(np.float32) * (1 if whole is None else whole)

        offsets = None if fine.bases is None else product(fine.bases, fine.shifts)
        return product(fine.scales, fine.steps), offsets

    def dequantize(self) -> np.ndarray:
        (outputs, inputs), (scales, offsets) = self.shape, self.factors()
        values = np.zeros((*scales.shape, self.format.run), np.float32)
        matrix = values.reshape(outputs, -1)[:, :inputs]
        matrix[:] = self.levels.view(jnp.float8_e4m3fn) if self.format.is_fp8 else self.levels
        values *= scales[..., None]
        if offsets is not None:
            values += offsets[..., None]
        return matrix


def keeps_runs(index: np.ndarray, run: int) -> bool:
    """Whether each `run` of these inputs comes from one run of the matrix."""
    runs = np.pad(index, (0, -len(index) % run), "edge").reshape(-1, run) // run
    return bool((runs == runs[:, :1]).all())


def as_floats(matrix: Grid | np.ndarray) -> np.ndarray:
    return matrix.dequantize() if isinstance(matrix, Grid) else matrix


def packed_words(grid: Grid, inputs: int) -> np.ndarray:
    """Each output's words in the native form of cpu/kernels.h, padded to `inputs`."""
    format, outputs = grid.format, len(grid.levels)
    blocks = -(-inputs // format.block)

    def by_block(part: np.ndarray, period: int, words: int) -> np.ndarray:
        padded = np.zeros((outputs, blocks * format.block // period, *part.shape[2:]), part.dtype)
        padded[:, : part.shape[1]] = part
        raw = padded.reshape(outputs, blocks, -1).view(np.uint8)
        return np.pad(raw, ((0, 0), (0, 0), (0, 4 * words - raw.shape[2]))).view(np.uint32)

    floats = np.stack([grid.scales] if grid.bases is None else [grid.scales, grid.bases], axis=-1)
    parts = floats.astype(np.float32 if format.is_wide else np.float16), grid.steps, grid.shifts
    periods = format.span, format.group, format.group
    header = [
        by_block(part, period, words)
        for part, period, words in zip(parts, periods, format.header, strict=True)
        if part is not None
    ]
    unsigned = np.zeros((outputs, blocks * format.block), np.uint8)
    np.add(grid.levels.view(np.uint8), np.uint8(format.zero), out=unsigned[:, : grid.shape[1]])
    lines = _planes(unsigned.view(np.uint32).reshape(-1, 8), format.bits)
    words = np.concatenate([*header, lines.reshape(outputs, blocks, -1)], axis=2)
    count = blocks * sum(format.header) + inputs // GROUP * format.bits
    return words.reshape(outputs, -1)[:, :count]


def plane_widths(bits: int) -> list[int]:
    return [width for width in (8, 4, 2, 1) if bits & width]


def _planes(quads: np.ndarray, bits: int) -> np.ndarray:
    """From 8 words of four levels each, to `bits` words."""
    if bits == 8:
        return quads
    lines, below = np.zeros((bits, len(quads)), np.uint32), 0
    for width in plane_widths(bits):
        for quad in range(8):
            part = quads[:, quad] >> below & (2**width - 1) * 0x01010101
            lines[below + quad * width // 8] |= part << quad * width % 8
        below += width
    return lines.T
