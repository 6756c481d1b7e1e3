"""RMSNorm and LayerNorm, on a sum whose order is fixed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """RMSNorm over the last axis, or LayerNorm when `center` is set."""

    scale: Float[Array, " K"]
    bias: Float[Array, " K"] | None = None
    eps: float = dataclasses.field(default=1e-6, metadata={"static": True})
    center: bool = dataclasses.field(default=False, metadata={"static": True})


@jax.jit
def normalize(x: Float[Array, "... K"], norm: Norm) -> Float[Array, "... K"]:
    """Applies `norm` in float32. On the CPU, a row's bits do not depend on the other rows."""
    y = x.astype(jnp.float32)
    if norm.center:
        y = y - _mean(y)
    y = y * lax.rsqrt(rounded(_mean(rounded(y * y))) + norm.eps)
    y = rounded(rounded(y) * norm.scale.astype(jnp.float32))
    if norm.bias is not None:
        y = y + norm.bias.astype(jnp.float32)
    return y.astype(x.dtype)


@jax.custom_jvp
def rounded(product: Array) -> Array:
    """The same values, which the CPU must round before it adds anything to them.

    It fuses a product into a sum where both land in one loop, and that depends on the shapes.
    """
    return lax.platform_dependent(
        product, cpu=lambda x: jnp.where(jnp.isnan(x), jnp.nan, x), default=lambda x: x
    )


rounded.defjvps(lambda tangent, *_: tangent)


def kernel_operands(norm: Norm | None) -> list[Array]:
    """The arrays that a native kernel takes for `norm`."""
    return [leaf.astype(jnp.float32) for leaf in jax.tree.leaves(norm)]


def kernel_flags(norm: Norm | None) -> int:
    """Describes `norm` to a native kernel, as the bits of `NormFlags` in cpu/handlers.cc."""
    return 0 if norm is None else 1 | 2 * (norm.bias is not None) | 4 * norm.center


@jax.custom_jvp
def ordered_sum(values: Float[Array, "*batch K"]) -> Float[Array, "*batch"]:
    """On the CPU, adds halves, since XLA picks the order of `sum` by the operand's shape."""
    return lax.platform_dependent(values, cpu=_sum_by_halves, default=lambda x: x.sum(-1))


# The halves are slow to differentiate, and a gradient needs no fixed order.
ordered_sum.defjvps(lambda tangent, *_: tangent.sum(-1))


def sum_in_order(values: Array, axis: int) -> Array:
    """The same for a short axis, whose entries are added one by one."""
    return functools.reduce(jnp.add, jnp.unstack(values, axis=axis))


def _mean(x: Float[Array, "... K"]) -> Float[Array, "... 1"]:
    return ordered_sum(x)[..., None] / x.shape[-1]


def _sum_by_halves(x: Float[Array, "... K"]) -> Float[Array, "..."]:
    width = 1 << (x.shape[-1] - 1).bit_length()
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])
    while width > 1:
        width //= 2
        x = x[..., :width] + x[..., width:]
    return x[..., 0]
