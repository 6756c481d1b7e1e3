"""Passes over the vocabulary that give a row the same bits alone and in a block."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from specdec.ops import native as kernels
from specdec.ops.norm import ordered_sum
from specdec.ops.platforms import by_platform, platform, wide_axes
from specdec.ops.rows import pick

_RUN = 32
_FAST_TOP_K = 16  # A GPU has a kernel up to this `k`, and beyond it sorts everything.
_INFINITY = 0x7F800000
_FEW_GAPS = 256
_DIGIT = 4  # Bits that an accelerator decides at a time.
_FEW_KEPT = 256  # The kernel keeps the top values sorted by insertion.

_is_native = jax.make_user_context(False)


def natively(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """Within this, the functions below take the CPU kernels, which have no gradients."""
    return _is_native(wanted and platform() == "cpu" and kernels.native_available())


def log_normalizer(logits: Float[Array, "*batch V"]) -> Float[Array, "*batch"]:
    if _suits_kernel(logits):
        rows = lax.collapse(logits[None], 0, -1)
        return _call("log_normalizer", [rows], rows[:, 0])[0].reshape(logits.shape[:-1])
    top = logits.max(-1)
    return top + jnp.log(ordered_sum(jnp.exp(logits - top[..., None])))


def first_argmax(values: Float[Array, "*batch V"]) -> Int[Array, "*batch"]:
    """`argmax` as two plain reductions, which the CPU vectorises. Always a valid index."""
    if _suits_kernel(values):
        return top_k(lax.collapse(values[None], 0, -1), 1)[1].reshape(values.shape[:-1])
    size = values.shape[-1]
    is_top = values == values.max(-1, keepdims=True)
    return jnp.where(is_top, jnp.arange(size), size - 1).min(-1)


def top_k(values: Float[Array, "B V"], k: int) -> tuple[Float[Array, "B k"], Int[Array, "B k"]]:
    """`lax.top_k`, but where that would sort, it searches only the `k` runs that peak highest."""
    if _suits_kernel(values) and 0 < k <= min(_FEW_KEPT, values.shape[1]):
        top, places = _call("top_k", [values], values[:, :k], jnp.int32(values[:, :k]))
        return top, places
    would_sort = platform() == "cpu" or (platform() != "tpu" and k > _FAST_TOP_K)
    if not would_sort or values.shape[1] < 4 * k * _RUN:
        top, places = lax.top_k(values, k)
        return top, places
    return _top_k_by_runs(values, k)


def _top_k_by_runs(values: Float[Array, "B V"], k: int) -> tuple[Array, Array]:
    batch, size = values.shape
    runs = jnp.pad(values, ((0, 0), (0, -size % _RUN)), constant_values=-jnp.inf)
    runs = runs.reshape(batch, -1, _RUN)
    # In the vocabulary's order, so that ties still go to the lowest id.
    best = jnp.sort(lax.top_k(runs.max(-1), k)[1])
    top, places = lax.top_k(pick(runs, best).reshape(batch, -1), k)
    return top, jnp.minimum(pick(best, places // _RUN) * _RUN + places % _RUN, size - 1)


@jax.jit
def smallest_cover(
    gaps: Float[Array, "*batch V"], weights: Int[Array, "*batch V"], needed: Int[Array, "..."]
) -> Float[Array, "*batch"]:
    """The least `g >= 0` at which the weights of all gaps up to `g` reach `needed`, or infinity.

    Bisects the float's bits instead of sorting. Integer weights add up the same in any order.
    """
    if _suits_kernel(gaps) and gaps.ndim == 2:
        operands = [gaps, weights, jnp.broadcast_to(jnp.int32(needed), len(gaps))]
        return _call("smallest_cover", operands, gaps[:, 0])[0]
    bits = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)

    def decide_bit(step: Array, found: Array) -> Array:
        trial = found | (1 << (30 - step))
        covered = jnp.where(bits < trial[..., None], weights, 0).sum(-1)
        return jnp.where(covered < needed, trial, found)

    def falls_short(trials: Int[Array, "*batch K"]) -> Array:
        below = bits[..., None, :] < trials[..., None]
        return jnp.where(below, weights[..., None, :], 0).sum(-1) < needed[..., None]

    def decide_digit(step: Array, found: Array) -> Array:
        # The last digit overlaps the one before it by a bit, which is then already right.
        shift = jnp.maximum(31 - _DIGIT * (step + 1), 0)
        trials = found[..., None] + (jnp.arange(1, 1 << _DIGIT) << shift)
        return jnp.where(falls_short(trials) & (trials > 0), trials, found[..., None]).max(-1)

    def without_a_loop() -> Array:
        if bits.shape[-1] > _FEW_GAPS:
            return lax.fori_loop(0, -(-31 // _DIGIT), decide_digit, zeros, unroll=True)
        # The answer is one of the gaps, or infinity.
        trials = jnp.concatenate([bits, zeros[..., None] + _INFINITY], -1)
        return jnp.where(falls_short(trials), trials, 0).max(-1)

    zeros = jnp.zeros_like(bits[..., 0])
    found = by_platform(cpu=lambda: lax.fori_loop(0, 31, decide_bit, zeros), gpu=without_a_loop)
    return lax.bitcast_convert_type(jnp.minimum(found, _INFINITY), jnp.float32)


def gumbel(keys: UInt32[Array, "B 2"], size: int) -> Float[Array, "B size"]:
    """Standard Gumbel noise from the data of threefry keys. An entry does not depend on `size`."""
    if _is_native.value and not wide_axes(keys):
        return _call("gumbel", [keys], jax.ShapeDtypeStruct((len(keys), size), jnp.float32))[0]
    typed = jax.random.wrap_key_data(keys, impl="threefry2x32")
    with jax.threefry_partitionable(True):
        return jax.vmap(lambda key: jax.random.gumbel(key, (size,), jnp.float32))(typed)


def at_token(values: Float[Array, "*batch V"], token: Int[Array, "*batch"]) -> Array:
    """Each distribution's entry for its own token."""
    return jnp.take_along_axis(values, token[..., None], -1, mode="clip")[..., 0]


def _suits_kernel(values: Array) -> bool:
    return _is_native.value and values.dtype == jnp.float32 and not wide_axes(values)


def _call(name: str, operands: list[Array], *like: Any) -> list[Array]:
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]
    return kernels.call(f"specdec_{name}", results, operands, isa=np.int32(kernels.isa_index()))
