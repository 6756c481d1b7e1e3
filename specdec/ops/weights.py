"""The forms that a weight matrix takes, and how to read values back out of them.

On the CPU kernels:

- int16 has one scale for each output, a power of two, so all but the smallest bfloat16 weights keep
  their values. Activations are rounded to 16 bits, by token and group of 128 inputs.
- int8 has a scale for each output and group of 32 inputs. Activations are rounded to int8 in groups
  of at most 32, so an outlier affects only its own group.
- int4, int5 and int6 are affine. 256 inputs share a scale, and each 32 have an integer step and
  shift. Step times level plus shift fits in a byte, so a block is expanded once for a whole pass.
- mxfp4 and FP8 are widened exactly, and multiplied in float32.

XLA leaves activations as they are. There int8 has float32 scales and takes 9 bits, and int4 has a
bfloat16 scale and offset for each group and takes 5. A published grid takes 4 or 8 bits a level,
and a float32 scale and offset for each group: 6 bits a weight for Q4_K, and 10 for Q6_K.
"""

import dataclasses
import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Integer, UInt32

from specdec.ops.grids import BLOCK, GROUP, GridFormat, plane_widths

Format: TypeAlias = str | GridFormat
"""A name in `FORMATS`, or the grid that weights were published in."""


class WeightFormat(NamedTuple):
    """What the loader, the operations and the flags know about one way of storing a matrix."""

    bits: int
    error: float = 0.0
    """A bound on what quantizing does to a weight, as a share of the largest. 0 for floats."""
    tables: tuple[str, str] | None = None
    """If the embedding and the output head have another format: that on XLA, and the native one."""
    sensitive: str | None = None
    """On the native kernels, that of the matrices whose errors matter most, if it is another."""
    is_offered: bool = True
    """Whether users can ask for it. Otherwise the loader chooses it."""
    is_stepped: bool = False
    """Each group has an offset, and in the native form an integer step. See cpu/kernels.h."""
    end_lines: int = 0
    """1 if a packed output has a single scale, after its last strip, and not one for each group."""

    @property
    def is_quantized(self) -> bool:
        return self.error > 0

    @property
    def strip_lines(self) -> int:
        """The 32-bit words that one output has in a packed strip, with those of its scales."""
        return STRIP * self.bits // 32 + self.is_quantized - self.end_lines


FORMATS = {
    "float32": WeightFormat(32),
    "bfloat16": WeightFormat(16),
    "float16": WeightFormat(16),  # Only on XLA.
    "int16": WeightFormat(16, error=1 / 1024, end_lines=1),
    "int8": WeightFormat(8, error=1 / 32),
    "int6": WeightFormat(6, error=1 / 8, is_offered=False, is_stepped=True),
    "int5": WeightFormat(5, error=1 / 4, is_offered=False, is_stepped=True),
    # Every logit comes straight from a table, so four bits there cost too much agreement.
    "int4": WeightFormat(
        4, error=1 / 2, tables=("int8", "int6"), sensitive="int5", is_stepped=True
    ),
    "mxfp4": WeightFormat(4, error=1 / 4, is_offered=False),
}
# In the order of `Format` in cpu/kernels.h.
_KERNEL_FORMATS = ("float32", "bfloat16", "int16", "int8", "mxfp4", "fp8", "grid", "stepped")
_STEPPED_HEADER = 3
PANEL = 64  # Outputs that lie side by side in a packed weight.
STRIP = 2 * GROUP  # A panel's inputs are padded to a multiple of this.


def traits(format: Format) -> WeightFormat:
    if isinstance(format, GridFormat):  # It may hold coarser grids than its bits suggest.
        return WeightFormat(format.bits, error=1 / 2, is_offered=False)
    return FORMATS[format]


def panel_lines(format: Format, inputs: int) -> int:
    """The 32-bit words that one output takes when it is packed."""
    strips, own = -(-inputs // STRIP), traits(format)
    if not (isinstance(format, GridFormat) or own.is_stepped):
        return strips * own.strip_lines + own.end_lines
    header, block = _header(format)
    return -(-inputs // block) * header + strips * STRIP * own.bits // 32


def kernel_code(format: Format) -> np.ndarray:
    """The numbers that `set_format` in cpu/handlers.cc reads."""
    if isinstance(format, GridFormat):
        name, grid = "fp8" if format.is_fp8 else "grid", format
    else:
        name = "stepped" if FORMATS[format].is_stepped else format
        grid = GridFormat(0, 0, BLOCK, GROUP)
    sizes = traits(format).bits, _header(format)[0], grid.zero, grid.span, grid.group
    flags = grid.has_bases, grid.has_steps, grid.has_shifts, grid.is_wide
    return np.array([_KERNEL_FORMATS.index(name), *sizes, *flags], np.int32)


def _header(format: Format) -> tuple[int, int]:
    """The words of a block's header, and the block's inputs."""
    if isinstance(format, GridFormat):
        return sum(format.header), format.block
    return _STEPPED_HEADER, BLOCK


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A quantized matrix for XLA, with a scale for each output and group of 16 or 32 inputs.

    All leaves have inputs on axis 0 and outputs on axis 1, so they shard like the plain matrix.
    Up to 4 bits, a byte holds an even input in its low half and the next input in its high half.
    Such levels are unsigned, and `zero` too great.
    """

    values: Integer[Array, "packed_K N"]
    scales: Float[Array, "groups N"]
    format: Format = dataclasses.field(metadata={"static": True})
    inputs: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs, self.values.shape[-1]

    @property
    def group(self) -> int:
        return self.format.run if isinstance(self.format, GridFormat) else GROUP

    @property
    def zero(self) -> int:
        return self.format.zero if isinstance(self.format, GridFormat) else 0

    @property
    def has_integers(self) -> bool:
        return self.format != "mxfp4" and not getattr(self.format, "is_fp8", False)

    def dequantize(self) -> Float[Array, "K N"]:
        return lax.collapse(self._groups(), 0, 2)[: self.inputs]

    def _groups(self) -> Float[Array, "groups group N"]:
        values = self.values
        if self.format == "mxfp4":
            values = widen_small_floats(jnp.stack([values, values >> 4], axis=1), 2, 1)
        elif not self.has_integers:
            values = lax.bitcast_convert_type(values, jnp.float8_e4m3fn)
        elif traits(self.format).bits <= 4:
            values = (jnp.stack([values, values >> 4], axis=1) & 15) - self.zero
        groups, outputs = self.scales.shape
        values = values.reshape(groups, self.group, outputs).astype(jnp.float32)
        return values * self.scales[:, None].astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Affine(Quantized):
    """The same, with an offset beside each scale."""

    offsets: Float[Array, "groups N"]

    def _groups(self) -> Float[Array, "groups group N"]:
        return super()._groups() + self.offsets[:, None].astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A matrix laid out for the native kernels; cpu/kernels.h describes the layout."""

    panels: UInt32[Array, "panels lines 64"]
    format: Format = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """A matrix for XLA that is stored with a row for each token.

    To gather columns, a TPU first copies the whole matrix. A product takes either order.
    """

    rows: Float[Array, "N K"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[1], self.rows.shape[0]


Weight: TypeAlias = jax.Array | Quantized | Packed | Table


@jax.jit
def embed(weight: Weight, ids: Int[Array, "..."]) -> Float[Array, "... K"]:
    """Columns `ids` of `weight` in float32. Ids out of range are clipped."""
    inputs, outputs = weight.shape
    flat = jnp.clip(ids.reshape(-1), 0, outputs - 1)
    if isinstance(weight, Packed):
        rows = _unpack(weight.panels[flat // PANEL, :, flat % PANEL], weight.format)[:, :inputs]
    elif isinstance(weight, Quantized):
        rows = jax.tree.map(lambda leaf: leaf[:, flat], weight).dequantize().T
    elif isinstance(weight, Table):
        rows = take_floats(weight.rows, flat, 0)
    else:
        rows = take_floats(weight, flat, 1).T
    return rows.reshape(*ids.shape, inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def take_floats(matrix: Array, ids: Int[Array, "..."], axis: int) -> Array:
    """`jnp.take` in float32, with ids clipped."""

    def plainly(matrix: Array) -> Array:
        return jnp.take(matrix, ids, axis, mode="clip").astype(jnp.float32)

    def as_bits(matrix: Array) -> Array:
        bits = jnp.take(lax.bitcast_convert_type(matrix, jnp.uint16), ids, axis, mode="clip")
        return _from_bits(bits.astype(jnp.uint32) << 16)

    if matrix.dtype != jnp.bfloat16:
        return plainly(matrix)
    # On the CPU, XLA widens the whole table before it gathers bfloat16.
    return lax.platform_dependent(matrix, cpu=as_bits, default=plainly)


@take_floats.defjvp
def _take_jvp(
    axis: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    change = jnp.take(tangents[0], primals[1], axis, mode="clip")
    return take_floats(*primals, axis), change.astype(jnp.float32)


def _unpack(words: UInt32[Array, "I lines"], format: Format) -> Float[Array, "I padded_K"]:
    """Decodes whole columns of a packed weight."""
    if isinstance(format, GridFormat) or FORMATS[format].is_stepped:
        return _unpack_blocks(words, format)
    if format == "float32":
        return _from_bits(words)
    if format == "bfloat16":
        return _split_bfloat16(words)
    if format == "int16":
        levels = lax.collapse(lax.bitcast_convert_type(words[:, :-1], jnp.int16), 1)
        return levels.astype(jnp.float32) * _from_bits(words[:, -1:])
    count, lines = words.shape
    strip_lines = FORMATS[format].strip_lines
    strips = words.reshape(count, lines // strip_lines, strip_lines)
    values = lax.bitcast_convert_type(strips[..., 1:], jnp.int8)
    if format == "mxfp4":
        values = widen_small_floats(jnp.stack([values, values >> 4], axis=-1), 2, 1)
    scales = _split_bfloat16(strips[..., 0])
    values = values.reshape(*scales.shape, GROUP).astype(jnp.float32)
    return lax.collapse(values * scales[..., None], 1)


def _unpack_blocks(words: UInt32[Array, "I lines"], format: Format) -> Float[Array, "I padded_K"]:
    bits, (header_lines, block) = traits(format).bits, _header(format)
    lines = header_lines + block // GROUP * bits
    words = jnp.pad(words, ((0, 0), (0, -words.shape[1] % lines)))
    header, planes = jnp.split(words.reshape(-1, lines), [header_lines], axis=1)
    planes, levels, below = planes.reshape(-1, bits), jnp.uint32(0), 0
    for width in plane_widths(bits):
        place = np.arange(GROUP, dtype=np.uint32) // 4 * width
        first_bit = place % 8 + np.arange(GROUP, dtype=np.uint32) % 4 * 8
        levels |= (planes[:, below + place // 8] >> first_bit & 2**width - 1) << below
        below += width
    levels = levels.reshape(-1, block).astype(jnp.int32)
    if isinstance(format, GridFormat):
        return _grid_values(header, levels, format).reshape(len(words), -1)
    group = np.arange(block, dtype=np.uint32) // GROUP
    first, steps, shifts = jnp.split(header, 3, axis=1)
    shifts = (shifts >> 4 * group & 15) << 4 | (first >> 2 * group & 3) << 2
    steps = (steps >> 4 * group & 15) + 1
    whole = steps.astype(jnp.int32) * levels + shifts.astype(jnp.int32) - 128
    return (_from_bits(first >> 16 << 16) * whole.astype(jnp.float32)).reshape(len(words), -1)


def _grid_values(header: Array, levels: Array, format: GridFormat) -> Float[Array, "blocks block"]:
    floats, steps, shifts = jnp.split(header, np.cumsum(format.header[:2]), axis=1)
    inputs = np.arange(format.block)

    def factor(which: int, whole: Array) -> Array:
        numbers = lax.bitcast_convert_type(floats, jnp.float32 if format.is_wide else jnp.float16)
        index = inputs // format.span * (1 + format.has_bases) + which
        number = lax.collapse(numbers, 1)[:, index].astype(jnp.float32)
        if whole.shape[1] == 0:
            return number
        whole = lax.collapse(lax.bitcast_convert_type(whole, jnp.int8), 1)
        return number * whole[:, inputs // format.group].astype(jnp.float32)

    if format.is_fp8:
        levels = lax.bitcast_convert_type(levels.astype(jnp.uint8), jnp.float8_e4m3fn)
    values = (levels.astype(jnp.float32) - format.zero) * factor(0, steps)
    return values + factor(1, shifts) if format.has_bases else values


def widen_small_floats(codes: Integer[Array, "..."], exponent: int, fraction: int) -> Array:
    """The number in each code's lowest bits, computed as by `widen_e2m1` in cpu/simd.h."""
    codes, sign, bias = codes.astype(jnp.int32), 1 << exponent + fraction, 2 ** (exponent - 1) - 1
    normal = _from_bits(((codes & sign - 1) << 23 - fraction) + (127 - bias << 23))
    size = jnp.minimum(normal, 2 * normal - 2.0 ** (1 - bias))
    return jnp.where(codes & sign != 0, -size, size)


def _split_bfloat16(words: UInt32[Array, "I W"]) -> Float[Array, "I 2*W"]:
    return lax.collapse(_from_bits(jnp.stack([words << 16, words >> 16 << 16], axis=-1)), 1)


def _from_bits(bits: UInt32[Array, "..."]) -> Float[Array, "..."]:
    return lax.bitcast_convert_type(bits, jnp.float32)
