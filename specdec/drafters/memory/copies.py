"""Where the end of a draft has occurred in the request's own text, and what came next."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specdec.contracts import History
from specdec.drafters.lookup import LONGEST_MATCH, matches_before
from specdec.ops.platforms import bounded_for
from specdec.ops.rows import pick
from specdec.pytrees import pytree

_STRETCH, _MATCHES, _COMMONEST = 1024, 8, 5
_BUCKETS = 8192
"""Tokens are counted by their id modulo this, since the whole vocabulary takes long to clear."""


@pytree
class Copies:
    """The longest matches after each of `W` nodes, and of equal ones the latest."""

    tokens: Int[Array, "B W M"]
    lengths: Int[Array, "B W M"]
    """0 marks an empty place."""
    distances: Int[Array, "B W M"]


@pytree
class Census:
    """Which tokens the text has. It gives a guess where nothing matches."""

    counts: Int[Array, "B buckets"]
    commonest: Int[Array, "B M"]
    total: Int[Array, " B"]

    @classmethod
    def of(cls, text: Int[Array, "B T"]) -> "Census":
        ids, places = jnp.where(text < 0, _BUCKETS, text % _BUCKETS), jnp.arange(text.shape[1])
        zeros = jnp.zeros(_BUCKETS, jnp.int32)
        counts = jax.vmap(lambda row: zeros.at[row].add(1, mode="drop"))(ids)
        last = jax.vmap(lambda row: zeros.at[row].max(places, mode="drop"))(ids)
        scores = pick(counts, ids) * (pick(last, ids) == places) + places / len(places)
        best = lax.top_k(jnp.where(text < 0, 0, scores), min(_COMMONEST, len(places)))[1]
        return cls(counts, pick(text, best), (text >= 0).sum(1))

    def count(self, tokens: Int[Array, "B *K"]) -> Int[Array, "B *K"]:
        return pick(self.counts, tokens % _BUCKETS)


def searched_text(history: History) -> Int[Array, "B T"]:
    """The end of the text, after the earlier stretch that matches it best. Padded with -1.

    So a node costs the same in any context.
    """
    history = history.after_source()
    capacity, near = history.tokens.shape[1], history.length - 2 * _STRETCH
    if capacity <= 2 * _STRETCH:
        return history.last(capacity)
    ending = history.last(LONGEST_MATCH)

    def search(block: Array, best: Array) -> Array:
        start = jnp.full_like(near, block * _STRETCH - LONGEST_MATCH)
        lengths = matches_before(history.window(start, _STRETCH + LONGEST_MATCH), ending)
        places = start[:, None] + jnp.arange(lengths.shape[1])
        is_far = places < near[:, None] + _STRETCH
        return jnp.maximum(best, (is_far * (lengths * capacity + places)).max(1))

    blocks = jnp.where(near > 0, near // _STRETCH + 2, 0).max()
    best = bounded_for(capacity // _STRETCH, blocks, search, jnp.zeros_like(near)) % capacity
    earlier = history.window(jnp.minimum(best - _STRETCH // 2, near), _STRETCH)
    return jnp.concatenate([earlier, history.last(_STRETCH)], 1)


def extended(
    text: Int[Array, "B T"], lengths: Int[Array, "B W T"], tokens: Int[Array, "B W"]
) -> Int[Array, "B W T"]:
    """The lengths of `matches_before`, once the ending has grown by a token."""
    longer = jnp.where(text[:, None] == tokens[..., None], lengths + 1, 0)
    return jnp.pad(longer[..., :-1], ((0, 0), (0, 0), (1, 0)))


def longest(text: Int[Array, "B T"], lengths: Int[Array, "B W T"]) -> Copies:
    size = text.shape[1]
    ranks = jnp.float32((lengths > 0) * (lengths * size + jnp.arange(size)))
    ranks = lax.top_k(lax.collapse(ranks, 0, 2), min(_MATCHES, size))[0]
    matched, places = jnp.divmod(jnp.int32(ranks).reshape(*lengths.shape[:2], -1), size)
    return Copies(pick(text, places), matched, size - places)
