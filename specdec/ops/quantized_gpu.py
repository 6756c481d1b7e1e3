"""Products with a quantized matrix on a GPU, which widen its weights only in registers.

XLA's own product first writes the whole widened matrix to memory, and so is slower than bfloat16.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specdec.ops.grids import GROUP
from specdec.ops.platforms import has_kernels, platform, run_kernel, tuning
from specdec.ops.weights import Quantized

_COLUMNS = 128  # One cache line of bytes.
_PROGRAMS = 256  # Enough to occupy a large card.
_MOST_PARTS = 8


def uses_kernel(*operands: Any) -> bool:
    return tuning().quantized_kernel and has_kernels(*operands)


def can_multiply(x: Float[Array, "B T K"], weight: Quantized) -> bool:
    """Whether `multiply` takes these operands."""
    is_one_row = x.shape[:2] == (1, 1)
    return platform() == "gpu" and x.size > 0 and (is_one_row or _suits_kernel(x, weight))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def multiply(x: Float[Array, "B T K"], weight: Quantized, precision: Any) -> Float[Array, "B T N"]:
    """`x @ weight` in float32."""
    rows = jnp.pad(lax.collapse(x, 0, 2), ((0, 0), (0, -weight.inputs % GROUP)))
    y = _by_kernel(rows, weight, precision) if _suits_kernel(x, weight) else _by_sum(rows, weight)
    return y.reshape(*x.shape[:2], -1)


@multiply.defjvp
def _multiply_jvp(precision: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Quantized weights are never trained."""
    matrix = primals[1].dequantize().astype(primals[0].dtype)
    change = jnp.matmul(tangents[0], matrix, precision=precision, preferred_element_type="float32")
    return multiply(*primals, precision), change


def _suits_kernel(x: Array, weight: Quantized) -> bool:
    # Triton multiplies no fewer than 16 inputs, and a group's half-bytes make two products.
    is_deep = len(weight.values) >= 16 * len(weight.scales)
    return weight.has_integers and is_deep and uses_kernel(x, weight)


def _by_sum(row: Float[Array, "1 K"], weight: Quantized) -> Float[Array, "1 N"]:
    """A reduction, into which XLA fuses the widening. With more rows, it may not compile."""
    return (row.T[: weight.inputs].astype(jnp.float32) * weight.dequantize()).sum(0, keepdims=True)


def _by_kernel(rows: Float[Array, "M K"], weight: Quantized, precision: Any) -> Float[Array, "M N"]:
    """Multiplies by a group's integer levels, and then scales the product."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    count, (groups, outputs), size = len(rows), weight.scales.shape, weight.group
    lines = len(weight.values) // groups  # Of bytes, in a group.
    if lines < size:
        # A group's even inputs come first, to meet the bytes' low halves.
        rows = rows.reshape(count, groups, lines, 2).swapaxes(2, 3).reshape(count, -1)
    height = min(max(pl.next_power_of_2(count), 16), 64)
    grid = pl.cdiv(count, height), pl.cdiv(outputs, _COLUMNS)
    # With few tiles of outputs, the inputs are divided among programs too.
    most = min(pl.cdiv(_PROGRAMS, grid[0] * grid[1]), _MOST_PARTS)
    parts = max(n for n in range(1, most + 1) if groups % n == 0)
    share = groups // parts
    at_once = max(n for n in (1, 2, 4) if share % n == 0 and n * rows.dtype.itemsize <= 8)

    def kernel(rows: Any, values: Any, scales: Any, *rest: Any) -> None:
        *offsets, result = rest
        is_row = (pl.program_id(0) * height + jnp.arange(height) < count)[:, None]
        is_column = (pl.program_id(1) * _COLUMNS + jnp.arange(_COLUMNS) < outputs)[None, :]

        def add(step: Array, total: Array) -> Array:
            for group in (step * at_once + i for i in range(at_once)):
                levels = triton.load(values.at[pl.ds(group * lines, lines)], mask=is_column)
                halves = [levels]
                if lines < size:
                    halves = [(half & 15) - weight.zero for half in (levels, levels >> 4)]
                products, sums = [], []
                for i, half in enumerate(halves):
                    inputs = rows.at[:, pl.ds(group * size + i * lines, lines)]
                    x = triton.load(inputs, mask=is_row, other=0)
                    sums.append(x.astype(jnp.float32).sum(1, keepdims=True) if offsets else 0)
                    products.append(
                        jnp.dot(
                            x,
                            half.astype(x.dtype),
                            precision=precision,
                            preferred_element_type=jnp.float32,
                        )
                    )
                scale = triton.load(scales.at[pl.ds(group, 1)], mask=is_column)
                total += functools.reduce(jnp.add, products) * scale.astype(jnp.float32)
                for each in offsets:
                    offset = triton.load(each.at[pl.ds(group, 1)], mask=is_column)
                    total += functools.reduce(jnp.add, sums) * offset.astype(jnp.float32)
            return total

        total = lax.fori_loop(0, share // at_once, add, jnp.zeros((height, _COLUMNS), jnp.float32))
        triton.store(result, total, mask=is_row & is_column)

    values, *factors = jax.tree.leaves(weight)
    return run_kernel(
        kernel,
        *(rows, values, *factors),
        stages=3,
        name="quantized_product",
        grid=(*grid, parts),
        in_specs=[
            pl.BlockSpec((height, share * size), lambda m, n, part: (m, part)),
            pl.BlockSpec((share * lines, _COLUMNS), lambda m, n, part: (part, n)),
            *[pl.BlockSpec((share, _COLUMNS), lambda m, n, part: (part, n))] * len(factors),
        ],
        out_specs=pl.BlockSpec((None, height, _COLUMNS), lambda m, n, part: (part, m, n)),
        out_shape=jax.ShapeDtypeStruct((parts, count, outputs), jnp.float32),
    ).sum(0)
