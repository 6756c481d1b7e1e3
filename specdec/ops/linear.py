"""A matrix product, fused with the norm before it and the activation and residual after it."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.errors import SpecdecError
from specdec.ops import native as kernels
from specdec.ops import products
from specdec.ops.mixed_precision import mixed_product
from specdec.ops.norm import Norm, kernel_flags, kernel_operands, normalize
from specdec.ops.platforms import platform, tuning, wide_axes
from specdec.ops.weights import Packed, Quantized, Table, Weight, kernel_code

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]

# In the order of `Activation` in cpu/kernels.h.
ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda y: y,
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


def linear(
    x: Float[Array, "B T K"],
    weight: Weight,
    *,
    count: Int[Array, " B"] | None = None,
    norm: Norm | None = None,
    bias: Float[Array, " N"] | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Float[Array, "B T M"] | None = None,
    out_dtype: Any = None,
) -> Float[Array, "B T M"]:
    """Computes `residual + activation(norm(x) @ weight + bias)`.

    A `Packed` weight runs on the native kernel, and any other on XLA.

    Args:
      count: How many leading tokens of each row are live. The native kernel skips the others and
        gives zeros for them; XLA computes them like the rest.
      gated: The weight's outputs alternate gate and up, and the result is `activation(gate) * up`,
        half as wide.
      out_dtype: The type of the result; by default that of `x`.
    """
    check_activation(activation)
    if x.ndim != 3 or x.shape[2] != weight.shape[0]:
        raise SpecdecError(f"x must be [batch, tokens, {weight.shape[0]}], not {list(x.shape)}.")
    if gated and weight.shape[1] % 2:
        raise SpecdecError(
            f"A gated weight needs an even number of outputs, not {weight.shape[1]}."
        )
    if isinstance(weight, Packed):
        isa = kernels.isa_index()
        y = _native_linear(x, weight, count, norm, bias, residual, activation, gated, isa)
    else:
        y = _xla_linear(x, weight, norm, bias, residual, activation, gated)
    return y.astype(out_dtype or x.dtype)


def check_activation(activation: object) -> None:
    if activation not in ACTIVATIONS:
        names = ", ".join(filter(None, ACTIVATIONS))
        raise SpecdecError(f"Unknown activation {activation!r:.60}. Use one of {names}, or None.")


def activate(y: Array, activation: str | None, gated: bool) -> Array:
    if not gated:
        return ACTIVATIONS[activation](y)
    pairs = y.reshape(*y.shape[:-1], y.shape[-1] // 2, 2)
    return ACTIVATIONS[activation](pairs[..., 0]) * pairs[..., 1]


def _steady_product(x: Float[Array, "B T K"], matrix: Float[Array, "K N"]) -> Array:
    """A library chooses the order of its sums by the shapes, so short passes all get one shape.

    A GPU takes the rows that add under 5% to the bytes. On a mesh they would enlarge all-reduces.
    """
    (batch, tokens, _), size = x.shape, min(matrix.shape)
    rows = {"cpu": 2, "tpu": 8}.get(platform(), min(1 << max(size.bit_length() - 8, 0), 64))
    if tuning().steady_sums and not wide_axes(x, matrix):
        x = jnp.pad(x, ((0, 0), (0, max(-(-rows // max(batch, 1)) - tokens, 0)), (0, 0)))
    return jnp.matmul(x, matrix, preferred_element_type=jnp.float32)[:, :tokens]


@jax.custom_jvp
def _half_product(x: Float[Array, "B T K"], matrix: Float[Array, "K N"]) -> Array:
    """Activations can exceed float16's range, so each row is scaled by a power of two."""
    peak = jnp.abs(x.astype(jnp.float32)).max(-1, keepdims=True)
    bits = lax.bitcast_convert_type(jnp.maximum(peak, 1), jnp.int32) >> 23 << 23
    scale = lax.bitcast_convert_type(bits, jnp.float32) / 1024
    return _steady_product((x / scale).astype(jnp.float16), matrix) * scale


# In float32, since small gradients would vanish in float16.
_half_product.defjvps(
    lambda change, _, x, matrix: change @ matrix.astype(jnp.float32),
    lambda change, _, x, matrix: x @ change.astype(jnp.float32),
)


# The inner `jit`s let a model's layers share one trace and one lowering.
@functools.partial(jax.jit, static_argnames=("activation", "gated"))
def _xla_linear(
    x: Array,
    weight: Array | Quantized | Table,
    norm: Norm | None,
    bias: Array | None,
    residual: Array | None,
    activation: str | None,
    gated: bool,
) -> Array:
    if norm is not None:
        x = normalize(x, norm)
    weight = weight.rows.T if isinstance(weight, Table) else weight
    if isinstance(weight, Quantized) and products.can_multiply(x, weight):
        y = products.multiply(x, weight)
    elif isinstance(weight, Array) and (x.dtype, weight.dtype) == (jnp.bfloat16, jnp.float32):
        y = mixed_product(x, weight)
    elif isinstance(weight, Array) and weight.dtype == jnp.float16:
        y = _half_product(x, weight)
    else:
        matrix = (weight.dequantize() if isinstance(weight, Quantized) else weight).astype(x.dtype)
        if x.dtype == jnp.bfloat16:
            y = _steady_product(x, matrix)
        else:
            y = jnp.matmul(x, matrix, precision="highest", preferred_element_type=jnp.float32)
    if residual is None:
        # A TPU would fold a later reshape into the product, and keep a transposed matrix for it.
        y = lax.platform_dependent(y, tpu=lax.optimization_barrier, default=lambda same: same)
    if bias is not None:
        y = y + bias
    y = activate(y, activation, gated)
    return y if residual is None else y + residual


@functools.partial(jax.jit, static_argnames=("activation", "gated", "isa"))
def _native_linear(
    x: Array,
    weight: Packed,
    count: Array | None,
    norm: Norm | None,
    bias: Array | None,
    residual: Array | None,
    activation: str | None,
    gated: bool,
    isa: int,
) -> Array:
    shape = (*x.shape[:2], weight.shape[1] // (2 if gated else 1))
    operands = [x.astype(jnp.float32), weight.panels, *kernel_operands(norm)]
    if count is not None:
        operands.append(count.astype(jnp.int32))
    if bias is not None:
        operands.append(bias.astype(jnp.float32))
    if residual is not None:
        operands.append(jnp.broadcast_to(residual, shape).astype(jnp.float32))
    # The bits of `LinearFlags` in cpu/handlers.cc.
    flags = (count is not None) | 2 * (bias is not None) | 4 * (residual is not None) | 8 * gated
    (y,) = kernels.call(
        "specdec_linear",
        [jax.ShapeDtypeStruct(shape, jnp.float32)],
        operands,
        isa=np.int32(isa),
        format=kernel_code(weight.format),
        activation=np.int32(list(ACTIVATIONS).index(activation)),
        flags=np.int32(flags),
        norm=np.int32(kernel_flags(norm)),
        eps=np.float32(norm.eps if norm else 0),
    )
    return y
