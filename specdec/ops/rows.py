"""Indexing in which each row of the batch has indices of its own."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

_T = TypeVar("_T")


def pick(values: Array, index: Array) -> Array:
    """`values[b, index[b]]` for each row, with indices clipped into range."""
    index = jnp.clip(index, 0, values.shape[1] - 1)
    index = jnp.broadcast_to(index, (len(values), *index.shape[1:]))
    # With the rows as a batch axis, and not as an index, they stay on their devices of a mesh.
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(values, index)


def write_rows(buffer: Array, start: Array, values: Array, count: Array) -> Array:
    """Writes `values[b, :count[b]]` at `buffer[b, start[b]:]`. What overhangs is dropped."""
    steps = jnp.arange(values.shape[1])
    index = jnp.where(steps < count[:, None], start[:, None] + steps, buffer.shape[1])
    return jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(buffer, index, values)


def select(mask: Array, chosen: Array, otherwise: Array) -> Array:
    """`where`, for a mask over the leading axes."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (chosen.ndim - mask.ndim)), chosen, otherwise)


def select_rows(mask: Bool[Array, " B"], chosen: _T, otherwise: _T) -> _T:
    """`select` over two pytrees. An array that both hold, such as a pool, is left as it is."""

    def choose(a: Array, b: Array) -> Array:
        # The state of a single row may have scalars.
        return a if a is b else select(mask if a.ndim else mask[0], a, b)

    return jax.tree.map(choose, chosen, otherwise)


def marked_first(marked: Bool[Array, "B N"]) -> Int[Array, "B N"]:
    """The marked indices in order, and then zeros."""
    size = marked.shape[1]
    places = jnp.where(marked, jnp.cumsum(marked, 1) - 1, size)
    indices = jnp.arange(size, dtype=jnp.int32)
    return jax.vmap(lambda at: (0 * indices).at[at].set(indices, mode="drop"))(places)
