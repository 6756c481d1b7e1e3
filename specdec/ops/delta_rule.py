"""The gated delta rule over a tree of tokens (Yang et al., arXiv 2412.06464).

A token takes a head's state `S` to `decay * S + outer(key, update)`, where
`update = strength * (value - key @ (decay * S))`, and its output is `query @ S` after that. So the
state at any slot is the committed one plus a term for each slot on its path, and XLA needs no step
for each token: the updates of a pass solve one triangular system.

Axes: `H` key heads, each with `G` value heads; `K` and `V` are the sizes of a key and a value.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.ops import native as kernels
from specdec.ops.norm import Norm
from specdec.ops.rows import pick

# Slots that a commit takes at a time. A chain's path spans all slots, and few of them are kept.
_COMMIT_BLOCK = 16
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)

State = Float[Array, "B H G K V"]
Window = Float[Array, "B past+S H 2*K+G*V"]


class Steps(NamedTuple):
    """What each slot does to the state."""

    log_decays: Float[Array, "B S H G"]
    keys: Float[Array, "B S H K"]
    updates: Float[Array, "B S H G V"]


class Tokens(NamedTuple):
    queries: Float[Array, "B T H K"]
    keys: Float[Array, "B T H K"]
    values: Float[Array, "B T H G V"]
    strengths: Float[Array, "B T H G"]


def scan(
    state: State, steps: Steps, tokens: Tokens, paths: Bool[Array, "B T S"], start: Int[Array, " B"]
) -> tuple[Float[Array, "B T H G V"], Float[Array, "B T H G V"]]:
    """The outputs and updates of the tokens in the slots from `start` on. It is differentiable.

    Args:
      state: The state before the roots of the tree.
      steps: Holds these tokens' decays and keys already, and the updates of earlier slots.
      paths: Each token's own slot and those of its ancestors. A dead token has none.
    """
    steps = Steps(*(x[:, : paths.shape[2]] for x in steps))
    # The value heads of a group share its keys and queries.
    by_value_head = Steps._make([1, None, 1]), Tokens._make([None, None, 1, 1])
    values = jax.vmap(_scan_head, (0, *by_value_head, None, None), 1)
    heads = jax.vmap(values, (0, 1, 1, None, None), 1)
    return jax.vmap(heads)(state, steps, tokens, paths, start)


def _scan_head(
    state: Array, steps: Steps, tokens: Tokens, paths: Array, start: Array
) -> tuple[Array, Array]:
    """`scan` for one value head of one row."""
    width, slots = paths.shape
    from_root, from_slot = _decays(jnp.where(paths, steps.log_decays, 0))
    # Keys and queries read the state alike: the committed one, and then each slot's term.
    probes = jnp.stack([tokens.keys, tokens.queries])
    weights = jnp.where(paths, from_slot * _matmul(probes, steps.keys.T), 0)
    earlier = jnp.where(jnp.arange(slots)[:, None] < start, steps.updates, 0)
    by_key, by_query = from_root[:, None] * _matmul(probes, state) + _matmul(weights, earlier)
    # The columns of this pass's own slots, whose updates are not known yet. Dead ones may overhang.
    padded = jnp.pad(weights, ((0, 0), (0, 0), (0, width)))
    key_weights, query_weights = lax.dynamic_slice_in_dim(padded, start, width, 2)

    live, strengths = paths.any(-1, keepdims=True), tokens.strengths[:, None]
    solver = _inverse(jnp.where(live, strengths * key_weights, 0))
    updates = _matmul(solver, jnp.where(live, strengths * (tokens.values - by_key), 0))
    return jnp.where(live, by_query + _matmul(query_weights, updates), 0), updates


def _inverse(lower: Float[Array, "... T T"]) -> Float[Array, "... T T"]:
    """Inverts the matrix that has these entries below a diagonal of ones, half by half.

    On the CPU, `triangular_solve` calls LAPACK, which can hang beside a mesh's collectives.
    """
    size, half = lower.shape[-1], -(-lower.shape[-1] // 2)
    if size == 1:
        return jnp.ones_like(lower)
    even = jnp.pad(lower, [(0, 0)] * (lower.ndim - 2) + [(0, size % 2)] * 2)
    top, bottom = _inverse(jnp.stack([even[..., :half, :half], even[..., half:, half:]]))
    corner = -_matmul(bottom, _matmul(even[..., half:, :half], top))
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])[..., :size, :size]


def _decays(log_decays: Float[Array, "... S"]) -> tuple[Array, Array]:
    """What is left at the end of a path of the state before it, and of each slot's term."""
    # Summed from the end: differences of sums from the start would cancel on a long path.
    rest = jnp.exp(lax.cumsum(log_decays, log_decays.ndim - 1, reverse=True))
    return rest[..., 0], jnp.concatenate([rest[..., 1:], jnp.ones_like(rest[..., :1])], -1)


def commit(
    states: Sequence[State],
    steps: Sequence[Steps],
    path: Int[Array, "B D"],
    count: Int[Array, " B"],
) -> list[State]:
    """Several layers' states after the slots `path[:count]`."""
    block = min(_COMMIT_BLOCK, path.shape[1])

    def take_block(i: Array | int, states: list[State]) -> list[State]:
        depths = (i * block + jnp.arange(block))[None]
        slots, kept = pick(path, depths), depths < count[:, None]
        return [_advance(*layer, slots, kept) for layer in zip(states, steps, strict=True)]

    if block == path.shape[1]:
        return take_block(0, list(states))
    return lax.fori_loop(0, -(-count.max() // block), take_block, list(states))


@jax.jit
def _advance(state: State, steps: Steps, slots: Array, kept: Bool[Array, "B D"]) -> State:
    log_decays, keys, updates = (
        jnp.where(jnp.expand_dims(kept, range(2, x.ndim)), pick(x, slots), 0) for x in steps
    )
    from_root, from_slot = _decays(jnp.moveaxis(log_decays, 1, -1))
    updates = updates * jnp.moveaxis(from_slot, -1, 1)[..., None]
    written = jnp.einsum("bdhk,bdhgv->bhgkv", keys, updates, precision=lax.Precision.HIGHEST)
    return from_root[..., None, None] * state + written


def native_layer(
    x: Float[Array, "B T H 2*K+2*G*V+2*G"],
    state: State,
    window: Window,
    steps: Steps,
    indices: tuple[Int[Array, " B"], Int[Array, " B"], Int[Array, "B S"]],
    *,
    conv: Array,
    log_rates: Array,
    step_bias: Array,
    norm: Norm,
) -> tuple[Float[Array, "B T H*G*V"], Window, Steps]:
    """All that `models.delta_rule.DeltaRule` does between its projections, in one call.

    `indices` are the start, count and parents of a `Layout`. Dead tokens give zeros.
    """
    _, heads, group, _, value_size = state.shape
    shapes = [(*x.shape[:2], heads * group * value_size), *(x.shape for x in (window, *steps))]
    operands = [x, state, conv, log_rates, step_bias, norm.scale]
    operands += [index.astype(jnp.int32) for index in indices]
    out, window, *stored = kernels.call(
        "specdec_delta_rule",
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        [*operands, window, *steps],
        aliases={len(operands) + i: 1 + i for i in range(1 + len(steps))},
        isa=np.int32(kernels.isa_index()),
        eps=np.float32(norm.eps),
    )
    return out, window, Steps(*stored)


def native_commit(
    layers: Sequence[tuple[State, Window, Steps]], path: Int[Array, "B D"], count: Int[Array, " B"]
) -> list[tuple[State, Window]]:
    """Each layer's state and window after the slots `path[:count]`, in place."""
    operands = [path.astype(jnp.int32), count.astype(jnp.int32)]
    aliases: dict[int, int] = {}
    for i, (state, window, steps) in enumerate(layers):
        aliases |= {len(operands): 2 * i, len(operands) + 1: 2 * i + 1}
        operands += [state, window, *steps]
    results = kernels.call(
        "specdec_commit_delta_rule",
        [jax.ShapeDtypeStruct(operands[i].shape, jnp.float32) for i in aliases],
        operands,
        aliases,
        isa=np.int32(kernels.isa_index()),
    )
    return list(zip(results[::2], results[1::2], strict=True))
