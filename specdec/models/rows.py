"""Indexing in which each row of the batch has indices of its own."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def take(values: Array, index: Array) -> Array:
    """`values[b, index[b]]`, with indices clipped into range."""
    return jax.vmap(lambda row, at: jnp.take(row, at, axis=0, mode="clip"))(values, index)


def select(mask: Array, chosen: Array, otherwise: Array) -> Array:
    """`where`, for a mask over the leading axes."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (chosen.ndim - mask.ndim)), chosen, otherwise)


def marked_first(marked: Bool[Array, "B N"]) -> Int[Array, "B N"]:
    """The marked indices in order, and then zeros."""
    size = marked.shape[1]
    places = jnp.where(marked, jnp.cumsum(marked, 1) - 1, size)
    indices = jnp.arange(size, dtype=jnp.int32)
    return jax.vmap(lambda at: (0 * indices).at[at].set(indices, mode="drop"))(places)
