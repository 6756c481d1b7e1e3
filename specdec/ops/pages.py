"""Arrays with an entry for each token, whose rows may keep their entries in pages of a pool.

Such an array has the shape `[pools, heads, entries, D]`. Without a table, each row of the batch has
a pool to itself, in the order of its text. With one, the rows are divided evenly among the pools,
of which there is one for each shard of a mesh's `data` axis. Entry `i` of row `b` then lies in page
`table[b, i // PAGE]` of its pool.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.ops.rows import pick

PAGE = 32
"""The entries of a page. Equals kPage in cpu/kernels.h."""

PageTable: TypeAlias = Int[Array, "B W"] | None
Pools: TypeAlias = Float[Array, "pools H entries D"]


def capacity_of(pools: Pools, table: PageTable) -> int:
    """How many entries a row can have."""
    return pools.shape[2] if table is None else table.shape[1] * PAGE


def read_entries(
    pools: Pools, table: PageTable, index: Int[Array, "B T"]
) -> Float[Array, "B H T D"]:
    """Each row's entries at `index`, which is clipped into range."""
    places = _places(table, jnp.clip(index, 0, capacity_of(pools, table) - 1))
    return _gather(lambda head, at: head.at[at].get(mode="clip"), pools, places)


def read_block(
    pools: Pools, table: PageTable, first: Array | int, size: int
) -> Float[Array, "B H size D"]:
    """All rows' `size` entries from `first` on. With a table, both are multiples of `PAGE`."""
    if table is None:
        return lax.dynamic_slice_in_dim(pools, first, size, axis=2)

    def pages(head: Array, numbers: Array) -> Array:
        return head.reshape(-1, PAGE, head.shape[1]).at[numbers].get(mode="clip")

    numbers = lax.dynamic_slice_in_dim(table, first // PAGE, size // PAGE, axis=1)
    return lax.collapse(_gather(pages, pools, numbers), 2, 4)


def write_entries(
    pools: Pools,
    table: PageTable,
    first: Int[Array, " B"],
    count: Int[Array, " B"],
    entries: Float[Array, "B H T D"],
    is_ring: bool = False,
) -> Pools:
    """Writes each row's leading `count` entries from entry `first` on. Any overhang is dropped."""
    (shards, heads, stored, depth), steps = pools.shape, jnp.arange(entries.shape[2])
    index = first[:, None] + steps
    index = index % stored if is_ring else index
    is_live = (steps < count[:, None]) & (index < capacity_of(pools, table))
    places = jnp.where(is_live, _places(table, index), stored + steps)

    def write(head: Array, at: Array, new: Array) -> Array:
        # Rows that share a page may both write an entry of their common text.
        return head.at[at].set(new, mode="drop", unique_indices=table is None)

    entries = entries.astype(pools.dtype).reshape(shards, -1, *entries.shape[1:]).swapaxes(1, 2)
    entries = entries.reshape(shards, heads, -1, depth)
    return jax.vmap(jax.vmap(write))(pools, _per_head(places, pools), entries)


def _places(table: PageTable, index: Int[Array, "B T"]) -> Int[Array, "B T"]:
    return index if table is None else pick(table, index // PAGE) * PAGE + index % PAGE


def _gather(read: Callable[[Array, Array], Array], pools: Pools, at: Int[Array, "B T"]) -> Array:
    found = jax.vmap(jax.vmap(read))(pools, _per_head(at, pools))
    found = found.reshape(*pools.shape[:2], -1, at.shape[1], *found.shape[3:])
    return lax.collapse(found.swapaxes(1, 2), 0, 2)


def _per_head(at: Int[Array, "B T"], pools: Pools) -> Int[Array, "pools H N"]:
    """With pools and heads as batch axes, XLA neither transposes them nor gathers their shards."""
    at = at.reshape(len(pools), 1, -1)
    return jnp.broadcast_to(at, (*pools.shape[:2], at.shape[2]))
