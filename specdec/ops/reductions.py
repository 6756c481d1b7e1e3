"""Reductions over the vocabulary that give a row the same bits alone and in a block."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.ops.norm import ordered_sum
from specdec.ops.rows import pick

_RUN = 32


def log_normalizer(logits: Float[Array, "*batch V"]) -> Float[Array, "*batch"]:
    top = logits.max(-1)
    return top + jnp.log(ordered_sum(jnp.exp(logits - top[..., None])))


def first_argmax(values: Float[Array, "*batch V"]) -> Int[Array, "*batch"]:
    """`argmax` as two plain reductions, which the CPU vectorises. Always a valid index."""
    size = values.shape[-1]
    is_top = values == values.max(-1, keepdims=True)
    return jnp.where(is_top, jnp.arange(size), size - 1).min(-1)


def top_k(values: Float[Array, "B V"], k: int) -> tuple[Float[Array, "B k"], Int[Array, "B k"]]:
    """`lax.top_k`, but on the CPU it searches only the `k` runs with the highest peaks."""
    if values.shape[1] < 4 * k * _RUN:
        return lax.top_k(values, k)
    return lax.platform_dependent(
        values, cpu=lambda x: _top_k_by_runs(x, k), default=lambda x: tuple(lax.top_k(x, k))
    )


def _top_k_by_runs(values: Float[Array, "B V"], k: int) -> tuple[Array, Array]:
    batch, size = values.shape
    runs = jnp.pad(values, ((0, 0), (0, -size % _RUN)), constant_values=-jnp.inf)
    runs = runs.reshape(batch, -1, _RUN)
    # In the vocabulary's order, so that ties still go to the lowest id.
    best = jnp.sort(lax.top_k(runs.max(-1), k)[1])
    top, places = lax.top_k(pick(runs, best).reshape(batch, -1), k)
    return top, jnp.minimum(pick(best, places // _RUN) * _RUN + places % _RUN, size - 1)


def smallest_cover(
    gaps: Float[Array, "*batch V"], weights: Int[Array, "*batch V"], needed: Int[Array, "..."]
) -> Float[Array, "*batch"]:
    """The least `g >= 0` at which the weights of all gaps up to `g` reach `needed`, or infinity.

    Bisects the float's bits instead of sorting. Integer weights add up the same in any order.
    """
    bits = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)
    infinity = 0x7F800000

    def decide_bit(step: Array, found: Array) -> Array:
        trial = found | (1 << (30 - step))
        covered = jnp.where(bits < trial[..., None], weights, 0).sum(-1)
        return jnp.where(covered < needed, trial, found)

    found = lax.fori_loop(0, 31, decide_bit, jnp.zeros_like(bits[..., 0]))
    return lax.bitcast_convert_type(jnp.minimum(found, infinity), jnp.float32)


def at_token(values: Float[Array, "*batch V"], token: Int[Array, "*batch"]) -> Array:
    """Each distribution's entry for its own token."""
    return jnp.take_along_axis(values, token[..., None], -1, mode="clip")[..., 0]
