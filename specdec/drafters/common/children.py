"""From the logits at a draft tree's nodes to their children, for every drafter that has logits."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts import Context, Sampling
from specdec.contracts.sampling import by_row
from specdec.drafters.common.acceptance import acceptance_probs
from specdec.drafters.common.tree_growth import Children
from specdec.ops.reductions import log_normalizer, top_k
from specdec.ops.rows import pick

SHORTLIST = 64
"""Filters and noise act on this many of a node's likeliest tokens, not on the vocabulary."""


def children_of(
    logits: Float[Array, "B W V"],
    paths: Int[Array, "B W D"],
    position: Int[Array, " B"],
    context: Context,
    sampling: Sampling,
    branching: int,
    *,
    token_ids: Int[Array, "#B V"] | None = None,
    draws: bool = False,
) -> Children:
    """The best draft tokens for `position`, chosen with the target's noise if it is shared.

    Args:
        logits: Raw logits after each of `W` nodes.
        paths: The draft tokens down to each node, padded with -1.
        position: Where in the text the children would stand.
        context: The round's.
        sampling: The settings to draft with.
        branching: Children a node.
        token_ids: The target's ids, for logits over a part of its vocabulary.
        draws: Without shared noise, whether children are drawn, or are the likeliest tokens.
    """
    noise, batch = context.noise, len(logits)
    logits, ids = shortlist(adjusted(logits, paths, context, sampling, token_ids), token_ids)

    def gumbel() -> Array:
        if noise.shared:
            return pick(noise.gumbel(position, context.target.vocab_size), ids)
        if draws:
            return noise.gumbel(position, ids.size // batch).reshape(ids.shape)
        return jnp.zeros_like(logits)

    return best_children(logits, ids, sampling, branching, gumbel, draws and not noise.shared)


def adjusted(
    logits: Float[Array, "B W V"],
    paths: Int[Array, "B W D"],
    context: Context,
    sampling: Sampling,
    token_ids: Int[Array, "#B V"] | None = None,
) -> Float[Array, "B W V"]:
    """Applies the logits processors and the repetition penalty, as the target will at each node."""
    history, size = context.history, context.target.vocab_size
    logits = context.processors.apply_to_nodes(jnp.float32(logits), paths, size, token_ids)
    if token_ids is None:
        return jax.vmap(sampling.penalized, (1, None, 1), 1)(logits, history, paths)
    ids = jnp.broadcast_to(token_ids, (len(logits), logits.shape[2]))

    # Spreading each node's logits over the vocabulary would cost more than a head's whole pass.
    def penalize(logits: Array) -> Array:
        text = history.window(jnp.zeros_like(history.length), history.tokens.shape[1])
        in_text = jax.vmap(lambda used: jnp.zeros(size, bool).at[used].set(True, mode="drop"))(
            jnp.where(text < 0, size, text)
        )
        seen = pick(in_text, ids)[:, None] | (ids[:, None, :, None] == paths[:, :, None]).any(-1)
        penalty = by_row(sampling.repetition_penalty, logits)
        return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)

    logits = lax.cond(jnp.any(sampling.repetition_penalty != 1), penalize, lambda x: x, logits)
    return jnp.nan_to_num(logits, nan=jnp.finfo(jnp.float32).min)


def shortlist(
    logits: Float[Array, "B W V"], token_ids: Int[Array, "#B V"] | None = None
) -> tuple[Float[Array, "B W K"], Int[Array, "B W K"]]:
    """The logits and the ids of each node's likeliest tokens, in falling order."""
    found = top_k(lax.collapse(logits, 0, 2), min(SHORTLIST, logits.shape[2]))
    top, rows = (x.reshape(*logits.shape[:2], -1) for x in found)
    if token_ids is None:
        return top, rows
    return top, token_ids[0][rows] if len(token_ids) == 1 else pick(token_ids, rows)


def best_children(
    logits: Float[Array, "B W K"],
    ids: Int[Array, "B #W K"],
    sampling: Sampling,
    branching: int,
    gumbel: Callable[[], Float[Array, "B #W K"]],
    is_drawn: bool,
) -> Children:
    """Each node's top tokens, after the filters and under the noise that `gumbel` gives.

    With `is_drawn` the noise is fresh, so they are draws without replacement, and carry their `q`.
    """
    shape, top = logits.shape, lax.collapse(logits, 0, 2)

    def flat(values: Array) -> Array:
        return lax.collapse(jnp.broadcast_to(values, shape), 0, 2)

    def sampled() -> tuple[Array, Array]:
        scores = sampling.filtered(top)
        return scores, scores + flat(gumbel())

    scores, perturbed = sampling.either(lambda: (top, top), sampled)
    order = lax.top_k(perturbed, branching)[1]
    notes: Any = None
    if is_drawn:
        # A draw's place in the tree must not depend on the draw, so its estimate goes by its rank.
        probs = lax.top_k(acceptance_probs(scores, sampling), branching)[0]
        log_probs = _drawn_log_probs(scores, order, sampling)
        notes = jnp.broadcast_to(flat(ids)[:, None], log_probs.shape), log_probs
    else:
        probs = pick(acceptance_probs(perturbed, sampling), order)
    children = Children(pick(flat(ids), order), probs, notes)
    return jax.tree.map(lambda x: x.reshape(*shape[:2], *x.shape[1:]), children)


def _drawn_log_probs(
    scores: Float[Array, "B K"], order: Int[Array, "B k"], sampling: Sampling
) -> Float[Array, "B k K"]:
    """Each child's `q` over the shortlist, if the children were drawn in `order` by `scores`."""
    drawn = order[..., None] == jnp.arange(scores.shape[-1])
    # Child `k` was drawn without children 0 to `k - 1`, so that is its `q`.
    left = jnp.where(by_row(sampling.greedy_rows, drawn), drawn, jnp.cumsum(drawn, 1) - drawn == 0)
    remaining = jnp.where(left, scores[:, None], -jnp.inf)
    return remaining - log_normalizer(remaining)[..., None]
