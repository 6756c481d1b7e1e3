"""A mixture of MLPs that reads only the experts which some token chose.

The native kernel sorts the live tokens by expert, and its threads share the chosen experts' panels.
The Pallas kernel reads an expert in place, once for each tile of tokens that chose it. Without it,
a TPU uses `ragged_dot` for float weights, and a GPU a reduction for each of a few choices. Anywhere
else a tile copies its matrices first, since `ragged_dot` would multiply every token by every expert
there. Shapes are static, so XLA pays for as many experts as the tokens could choose.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.errors import SpecdecError
from specdec.ops import native as kernels
from specdec.ops import products
from specdec.ops.linear import ACTIVATIONS, activate, check_activation
from specdec.ops.norm import Norm, kernel_flags, kernel_operands, normalize, sum_in_order
from specdec.ops.platforms import platform, precision_for
from specdec.ops.weights import Packed, Quantized, Weight, kernel_code, take_floats

_REREADS = 2
"""Up to so many choices for each expert, reading it again moves less than copying it would."""
_WEIGHTS_AT_ONCE = 1 << 28
"""Bounds the copies of chosen matrices that XLA holds."""


class ClampedSwiglu(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` and `abs(up)` cut off at `limit`."""

    limit: float
    alpha: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertWeights:
    """Each expert's MLP. Every array of `up` and `down` has a leading axis of experts."""

    up: Weight
    down: Weight
    up_bias: Float[Array, "E N"] | None = None
    down_bias: Float[Array, "E H"] | None = None
    activation: str | ClampedSwiglu = dataclasses.field(default="silu", metadata={"static": True})
    gated: bool = dataclasses.field(default=True, metadata={"static": True})
    """As in `linear`: the outputs of `up` alternate gate and up."""

    @property
    def count(self) -> int:
        return jax.tree.leaves(self.up)[0].shape[0]


def experts(
    x: Float[Array, "B T H"],
    chosen: Int[Array, "B T K"],
    shares: Float[Array, "B T K"],
    weights: ExpertWeights,
    *,
    count: Int[Array, " B"] | None = None,
    norm: Norm | None = None,
    residual: Float[Array, "B T H"] | None = None,
) -> Float[Array, "B T H"]:
    """Computes `residual + sum(shares[k] * mlp[chosen[k]](norm(x)))` in float32.

    `Packed` weights run on the native kernel, where a token's bits do not depend on the other
    tokens. Any others run on XLA, and floats can be differentiated.

    Args:
      chosen: Each token's experts, which must all differ. Numbers out of range are clipped.
      count: How many leading tokens of each row are live. The kernels read no expert for the
        others, whose results mean nothing. The native one gives zeros.
    """
    (inputs, outputs), inner = weights.up.shape[-2:], weights.down.shape[-2]
    if not (isinstance(weights.activation, ClampedSwiglu) and weights.gated):
        check_activation(weights.activation)
    if outputs != inner * (1 + weights.gated):
        raise SpecdecError(f"The {outputs} outputs of up do not fit the {inner} inputs of down.")
    if x.ndim != 3 or x.shape[2] != inputs:
        raise SpecdecError(f"x must be [batch, tokens, {inputs}], not {list(x.shape)}.")
    if chosen.shape != shares.shape or chosen.shape[:-1] != x.shape[:2]:
        raise SpecdecError(
            f"chosen and shares must both be [{len(x)}, {x.shape[1]}, experts per token], not "
            f"{list(chosen.shape)} and {list(shares.shape)}."
        )
    if isinstance(weights.up, Packed):
        isa = kernels.isa_index()
        return _native_experts(x, chosen, shares, weights, count, norm, residual, isa)
    return _xla_experts(x, chosen, shares, weights, count, norm, residual)


@functools.partial(jax.jit, static_argnames="isa")
def _native_experts(
    x: Array,
    chosen: Array,
    shares: Array,
    weights: Any,
    count: Array | None,
    norm: Norm | None,
    residual: Array | None,
    isa: int,
) -> Array:
    up, down, activation = weights.up, weights.down, weights.activation
    operands = [x.astype(jnp.float32), chosen.astype(jnp.int32), shares.astype(jnp.float32)]
    operands += [up.panels, down.panels, *kernel_operands(norm)]
    # The bits of `LinearFlags` in cpu/handlers.cc.
    flags = 8 * weights.gated
    for bit, operand in {1: count, 2: weights.up_bias, 16: weights.down_bias, 4: residual}.items():
        if operand is not None:
            operands.append(operand.astype(jnp.int32 if bit == 1 else jnp.float32))
            flags |= bit
    is_clamped = isinstance(activation, ClampedSwiglu)
    limit, alpha = activation if is_clamped else (0, 0)
    results = [
        jax.ShapeDtypeStruct((*x.shape[:2], down.shape[1]), jnp.float32),
        # Scratch memory: the outputs of both matrices, the sorted choices and each group's end.
        *(jax.ShapeDtypeStruct((*chosen.shape, size), jnp.float32) for size in down.shape),
        *(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (chosen.shape, (weights.count,))),
    ]
    return kernels.call(
        "specdec_experts",
        results,
        operands,
        isa=np.int32(isa),
        up_format=kernel_code(up.format),
        down_format=kernel_code(down.format),
        activation=np.int32(len(ACTIVATIONS) if is_clamped else [*ACTIVATIONS].index(activation)),
        limit=np.float32(limit),
        alpha=np.float32(alpha),
        flags=np.int32(flags),
        norm=np.int32(kernel_flags(norm)),
        eps=np.float32(norm.eps if norm else 0),
    )[0]


@jax.jit
def _xla_experts(
    x: Array,
    chosen: Array,
    shares: Array,
    weights: ExpertWeights,
    count: Array | None,
    norm: Norm | None,
    residual: Array | None,
) -> Array:
    rows = lax.collapse(x if norm is None else normalize(x, norm), 0, 2)
    operands = rows, jnp.clip(lax.collapse(chosen, 0, 2), 0, weights.count - 1), weights
    backends = [products.backend_for(rows, stack) for stack in (weights.up, weights.down)]
    if platform() == "tpu" and not isinstance(weights.up, Quantized):
        outputs = _by_ragged_dot(*operands)  # Elsewhere XLA multiplies every row by every expert.
    elif all(backends):
        live = jnp.full(len(x), x.shape[1]) if count is None else count
        outputs = _by_kernel(
            backends[0], *operands, (jnp.arange(x.shape[1]) < live[:, None]).ravel()
        )
    elif platform() == "gpu" and chosen.size <= _REREADS * weights.count:
        outputs = _by_sums(*operands)
    else:
        outputs = _by_tiles(*operands)
    total = sum_in_order(shares[..., None] * outputs.reshape(*shares.shape, -1), 2)
    return total if residual is None else total + residual


def _by_ragged_dot(
    x: Float[Array, "R H"], chosen: Int[Array, "R K"], weights: Any
) -> Float[Array, "R*K H"]:
    order, places, sizes = _group(chosen, weights.count)
    owners = chosen.ravel()[order]

    def product(rows: Array, stack: Array, bias: Array | None) -> Array:
        y = lax.ragged_dot(
            rows.astype(x.dtype),
            stack.astype(x.dtype),
            sizes,
            precision=precision_for(x.dtype),
            preferred_element_type=jnp.float32,
        )
        return y if bias is None else y + bias[owners]

    inner = _activate(product(x[order // chosen.shape[1]], weights.up, weights.up_bias), weights)
    return product(inner, weights.down, weights.down_bias)[places]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_kernel(
    backend: Any, x: Float[Array, "R H"], chosen: Int[Array, "R K"], weights: Any, live: Array
) -> Float[Array, "R*K H"]:
    height = products.tile_height(-(-chosen.size // weights.count))
    rows, owners, slots = _tiled(jnp.where(live[:, None], chosen, -1), weights.count, height)

    def product(tiles: Array, stack: Any, bias: Array | None) -> Array:
        y = products.by_kernel(tiles.astype(x.dtype), stack, owners, backend)
        return y if bias is None else y + bias[owners][:, None]

    inner = _activate(product(x[rows], weights.up, weights.up_bias), weights)
    return lax.collapse(product(inner, weights.down, weights.down_bias), 0, 2)[slots]


@_by_kernel.defjvp
def _by_kernel_jvp(backend: Any, primals: Any, tangents: Any) -> Any:
    return jax.jvp(_by_tiles, primals[:3], tangents[:3])


def _by_sums(
    x: Float[Array, "R H"], chosen: Int[Array, "R K"], weights: Any
) -> Float[Array, "R*K H"]:
    """Each choice reads its expert in place, in a reduction."""

    def product(row: Array, owner: Array, stack: Any, bias: Array | None) -> Array:
        y = products.by_sum(row, _matrix(stack, owner))
        return y if bias is None else y + bias[owner]

    def mlp(row: Array, owner: Array) -> Array:
        inner = _activate(product(row, owner, weights.up, weights.up_bias), weights)
        return product(inner, owner, weights.down, weights.down_bias)

    return jax.vmap(mlp)(jnp.repeat(x, chosen.shape[1], 0), chosen.ravel())


def _by_tiles(
    x: Float[Array, "R H"], chosen: Int[Array, "R K"], weights: Any
) -> Float[Array, "R*K H"]:
    """Gathers a copy of the matrix for each tile."""
    height = min(len(x), max(products.SHORTEST, -(-chosen.size // weights.count)))
    if x.dtype == jnp.bfloat16:  # The product of a single row has another order.
        height = max(height, 2)
    rows, owners, slots = _tiled(chosen, weights.count, height)
    # A tile that is left over takes an expert that is read anyway.
    owners, tiles = jnp.where(owners < 0, chosen[0, 0], owners), len(owners)

    def product(tile: Array, owner: Array, stack: Any, bias: Array | None) -> Array:
        y = jnp.matmul(
            tile.astype(x.dtype),
            _matrix(stack, owner).astype(x.dtype),
            precision=precision_for(x.dtype),
            preferred_element_type=jnp.float32,
        )
        return y if bias is None else y + bias[owner]

    def mlp(inputs: tuple[Array, Array]) -> Array:
        tile, owner = inputs
        inner = _activate(product(tile, owner, weights.up, weights.up_bias), weights)
        return product(inner, owner, weights.down, weights.down_bias)

    inputs = x[rows], owners
    at_once = max(1, _WEIGHTS_AT_ONCE // math.prod(weights.up.shape[-2:]))
    outputs = (
        jax.vmap(mlp)(inputs) if tiles <= at_once else lax.map(mlp, inputs, batch_size=at_once)
    )
    return lax.collapse(outputs, 0, 2)[slots]


def _tiled(chosen: Int[Array, "R K"], count: int, height: int) -> tuple[Array, Array, Array]:
    """Cuts each expert's rows into tiles. A choice of -1 is left out.

    Returns each tile's rows, its expert or -1, and each choice's place among all tiles' rows.
    """
    choices, flat = chosen.size, chosen.ravel()
    # An expert has a row at most once, and only its last tile has room left.
    used = min(choices, count)
    tiles = used if height >= len(chosen) else (choices + used * (height - 1)) // height
    if len(chosen) == 1:
        return jnp.zeros((choices, height), int), flat, jnp.arange(choices) * height
    is_own = flat[:, None] == jnp.arange(count)
    ranks = jnp.cumsum(is_own, 0, dtype=jnp.int32)
    needed = -(-ranks[-1] // height)
    ends = jnp.cumsum(needed)
    slots = (is_own * ((ends - needed) * height + ranks - 1)).sum(1)
    at = jnp.where(flat < 0, tiles * height, slots)
    rows = jnp.zeros(tiles * height, int).at[at].set(jnp.arange(choices), mode="drop")
    owners = (ends <= jnp.arange(tiles)[:, None]).sum(1)
    owners = jnp.where(owners < count, owners, -1)
    return rows.reshape(tiles, height) // chosen.shape[1], owners, slots


def _matrix(stack: Any, owner: Array) -> Array:
    if isinstance(stack, Quantized):
        return jax.tree.map(lambda leaf: leaf[owner], stack).dequantize()
    return take_floats(stack, owner, 0)


def _group(chosen: Int[Array, "R K"], count: int) -> tuple[Array, Array, Array]:
    """The choices sorted by expert, each choice's place in that order, and the groups' sizes."""
    order = jnp.argsort(chosen.ravel())
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
    return order, places, (chosen.reshape(-1, 1) == jnp.arange(count)).sum(0, dtype=jnp.int32)


def _activate(y: Array, weights: ExpertWeights) -> Array:
    if not isinstance(weights.activation, ClampedSwiglu):
        return activate(y, weights.activation, weights.gated)
    limit, alpha = weights.activation
    gate, up = jnp.unstack(y.reshape(*y.shape[:-1], -1, 2), axis=-1)
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)
