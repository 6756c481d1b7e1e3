"""Products on an accelerator that read each matrix where it lies, and widen it only in registers.

XLA's own product would first write a chosen expert, or a widened matrix, to memory.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.ops import pallas
from specdec.ops.grids import GROUP
from specdec.ops.pallas import Block, Fold, Steps, Total
from specdec.ops.platforms import kernel_backend, platform, precision_for, tuning
from specdec.ops.weights import Quantized, traits, widen_small_floats

SHORTEST, TALLEST = 16, 64
"""The rows of a tile. A product of that many costs about as much as reading its matrix."""
_PROGRAMS, _MOST_PARTS = 256, 8  # Enough programs to occupy a large card.


def backend_for(x: Array, weight: Any) -> str | None:
    """The back end whose kernel multiplies `x` by this matrix, or by a stack of such."""
    backend = kernel_backend(x, weight) if tuning().product_kernel else None
    return backend if backend and x.size and _block(x, weight, backend) else None


def tile_height(rows: int) -> int:
    return min(max(1 << (rows - 1).bit_length(), SHORTEST), TALLEST)


def can_multiply(x: Float[Array, "B T K"], weight: Quantized) -> bool:
    """Whether `multiply` takes these operands."""
    return bool(backend_for(x, weight)) or (platform() == "gpu" and x.shape[:2] == (1, 1))


@jax.custom_jvp
def multiply(x: Float[Array, "B T K"], weight: Quantized) -> Float[Array, "B T N"]:
    """`x @ weight` in float32."""
    rows = lax.collapse(x, 0, 2)
    if not (backend := backend_for(x, weight)):
        return by_sum(rows[0], weight.dequantize())[None, None]
    height = tile_height(len(rows))
    tiles = jnp.pad(rows, ((0, -len(rows) % height), (0, 0))).reshape(-1, height, x.shape[2])
    y = by_kernel(tiles, jax.tree.map(lambda leaf: leaf[None], weight), None, backend)
    return lax.collapse(y, 0, 2)[: len(rows)].reshape(*x.shape[:2], -1)


@multiply.defjvp
def _multiply_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Quantized weights are never trained."""
    matrix = primals[1].dequantize().astype(primals[0].dtype)
    settings: Any = {"precision": precision_for(matrix.dtype), "preferred_element_type": "float32"}
    return multiply(*primals), jnp.matmul(tangents[0], matrix, **settings)


def by_sum(row: Float[Array, " K"], matrix: Float[Array, "K N"]) -> Float[Array, " N"]:
    """A reduction, into which XLA fuses the gathering and widening of the matrix."""
    return (row[:, None].astype(jnp.float32) * matrix).sum(0)


def by_kernel(
    tiles: Float[Array, "M height K"], stack: Any, owners: Int[Array, " M"] | None, backend: str
) -> Float[Array, "M height N"]:
    """Each tile times its owner's matrix, by default the first. An owner of -1 reads nothing."""
    from jax.experimental import pallas as pl

    (count, height, _), outputs = tiles.shape, stack.shape[-1]
    depth, width = _block(tiles, stack, backend) or (0, 0)
    leaves, inputs = jax.tree.leaves(stack), _padded_inputs(stack)
    tiles = jnp.pad(tiles, ((0, 0), (0, 0), (0, inputs - tiles.shape[2])))
    if _has_halves(stack):  # A group's even inputs come first, to meet the bytes' low halves.
        tiles = tiles.reshape(count, height, -1, stack.group // 2, 2).swapaxes(3, 4)
        tiles = lax.collapse(tiles, 2)
    # With few tiles of outputs, the inputs are divided among a GPU's programs too.
    columns, steps = pl.cdiv(outputs, width), inputs // depth
    divides = backend != "tpu" and owners is None
    most = min(pl.cdiv(_PROGRAMS, count * columns), _MOST_PARTS) if divides else 1
    parts = max(n for n in range(1, most + 1) if steps % n == 0)
    share = steps // parts

    def weight_index(ids: Any, step: Any, tables: Any) -> tuple[Any, ...]:
        if not tables:
            return 0, ids[0] * share + step, ids[2]
        owner = tables[0][ids[1]]
        return jnp.maximum(owner, 0), step, jnp.where(owner < 0, 0, ids[2])

    def widened(do: Steps, values: Any, *factors: Any) -> list[Any]:
        if not factors:
            return [values]
        groups, pieces = factors[0].shape[0], []
        lines = values.shape[0] // groups
        for group in range(groups):
            codes = do.rows(values, group * lines, lines).astype(jnp.int32)
            scale, *offset = (do.repeated(x, group, lines) for x in factors)
            for half in (codes & 15, codes >> 4 & 15) if _has_halves(stack) else (codes,):
                pieces.append(sum(offset, _levels(half, stack) * scale).astype(tiles.dtype))
        return pieces

    def add(do: Steps, ids: Any, step: Any, tables: Any, blocks: Any, so_far: Any) -> Any:
        return (do.dot(so_far[0], blocks[0], widened(do, *blocks[1:])),)

    blocks = [
        Block(tiles, (height, depth), lambda ids, step, _: (ids[1], 0, ids[0] * share + step))
    ]
    blocks += [Block(x, (x.shape[1] // steps, width), weight_index) for x in leaves]
    fold = Fold(
        "product",
        (parts, count, columns),
        lambda ids, tables: (jnp.minimum(tables[0][ids[1]], 0) + 1) * share if tables else share,
        share,
        add,
        [] if owners is None else [owners.astype(jnp.int32)],
        blocks,
        [Total((height, width), 0, outputs)],
    )
    return functools.reduce(jnp.add, jnp.unstack(pallas.run(fold, backend)[0]))


def _block(x: Array, weight: Any, backend: str) -> tuple[int, int] | None:
    """The inputs and outputs of one step, if the back end can tile this matrix."""
    inputs, outputs, size = _padded_inputs(weight), weight.shape[-1], x.dtype.itemsize
    if backend == "tpu":  # A block's last two axes are whole, or else multiples of 8 and 128.
        depth = next((n for n in (512, 256) if inputs % n == 0), inputs)
        return (depth, min(outputs, 512)) if depth <= 4096 else None
    is_quantized = isinstance(weight, Quantized)
    depth = math.gcd(inputs, (256 if is_quantized else 128) // size)
    # A tensor core multiplies no fewer than 16 inputs, and half-bytes make two such products.
    if depth < 16 or (_has_halves(weight) and weight.group < 32):
        return None
    if backend == "mosaic":
        is_narrow = size == 2 and (is_quantized or weight.dtype == x.dtype)
        width = math.gcd(outputs, 128)
        return (depth, width) if is_narrow and min(depth, width) >= 64 else None
    return (depth, min(1 << outputs.bit_length() - 1, 128)) if outputs >= 16 else None


def _padded_inputs(weight: Any) -> int:
    inputs = weight.shape[-2]
    return inputs + -inputs % GROUP if isinstance(weight, Quantized) else inputs


def _has_halves(weight: Any) -> bool:
    return isinstance(weight, Quantized) and traits(weight.format).bits <= 4


def _levels(codes: Array, weight: Quantized) -> Array:
    if not weight.has_integers:
        return widen_small_floats(codes, *((2, 1) if _has_halves(weight) else (4, 3)))
    return (codes - weight.zero if _has_halves(weight) else codes).astype(jnp.float32)
