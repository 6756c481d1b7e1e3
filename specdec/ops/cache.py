"""One layer's key-value cache: where its entries lie, and how an accepted path is kept."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specdec.ops import native as kernels

NATIVE_CACHES = ("float32", "float16")
"""The types of keys and values that the CPU kernels read. What overflows float16 is clipped."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KV:
    """Keys and values."""

    keys: Float[Array, "B Hkv capacity D"]
    values: Float[Array, "B Hkv capacity D"]
    is_ring: bool = dataclasses.field(default=False, metadata={"static": True})
    """Entry `i` lies at `i % capacity`, where it replaces one that has left the attention window.

    The capacity must cover the window and the live slots. Committed entries cannot be taken back.
    """


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a call's `T` tokens go in the cache, and what each of them sees.

    Attributes:
      length: The number of committed entries. Tentative slot `s` is entry `length + s`.
      start: The slot of the call's first token. The others follow it.
      count: How many leading tokens are live. Only those need to fit the slots and the cache.
      parents: Each slot's parent, an earlier slot, or -1 for the committed prefix.
      positions: `length` plus each token's depth in the tree.
      is_causal: If False, the slots must be a chain, and a token sees the call's later live tokens
        too. A window then only limits how far back it sees.
      is_chain: A promise that each slot's parent is the slot before it.
      shares_window: If True, every token's window starts where that of a token at `length` does.
    """

    length: Int[Array, " B"]
    start: Int[Array, " B"]
    count: Int[Array, " B"]
    parents: Int[Array, "B S"]
    positions: Int[Array, "B T"]
    is_causal: bool = dataclasses.field(default=True, metadata={"static": True})
    is_chain: bool = dataclasses.field(default=False, metadata={"static": True})
    shares_window: bool = dataclasses.field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Takes the place of a `Layout` in a pass without a cache. Every token must see itself."""

    positions: Int[Array, "B T"]
    mask: Bool[Array, "B T T"]
    """Whether the first token sees the second."""


def keep_path(
    kvs: Sequence[KV],
    length: Int[Array, " B"],
    path: Int[Array, "B P"],
    count: Int[Array, " B"],
    *,
    native: bool,
) -> tuple[KV, ...]:
    """Moves slot `path[b, i]` to slot `i` for all `i < count[b]`, in place. Paths must increase."""
    if not kvs or path.shape[1] == 0:
        return tuple(kvs)
    return _keep_path(tuple(kvs), length, path, count, native)


def write_entries(
    cache: Float[Array, "B Hkv capacity D"],
    first: Int[Array, " B"],
    count: Int[Array, " B"],
    entries: Float[Array, "B Hkv T D"],
    is_ring: bool,
) -> Float[Array, "B Hkv capacity D"]:
    """Writes each row's leading `count` entries from entry `first` on."""
    steps, capacity = jnp.arange(entries.shape[2]), cache.shape[2]
    index = first[:, None] + steps
    index = jnp.where(
        steps < count[:, None], index % capacity if is_ring else index, capacity + steps
    )

    def write(head: Array, index: Array, entries: Array) -> Array:
        return head.at[index].set(entries, mode="drop", unique_indices=True)

    # With rows and heads as batch axes, XLA neither transposes the cache nor gathers its shards.
    return jax.vmap(jax.vmap(write))(cache, _per_head(index, cache), entries.astype(cache.dtype))


def _per_head(index: Int[Array, "B T"], cache: Array) -> Int[Array, "B Hkv T"]:
    return jnp.broadcast_to(index[:, None], (*cache.shape[:2], index.shape[1]))


@functools.partial(jax.jit, static_argnames="native")
def _keep_path(
    kvs: tuple[KV, ...], length: Array, path: Array, count: Array, native: bool
) -> tuple[KV, ...]:
    if not native:
        return tuple(_move(kv, length, path, count) for kv in kvs)
    caches, structure = jax.tree.flatten(kvs)
    indices = [array.astype(jnp.int32) for array in (length, path, count)]
    moved = kernels.call(
        "specdec_keep_path",
        [jax.ShapeDtypeStruct(cache.shape, cache.dtype) for cache in caches],
        [*indices, *caches],
        aliases={len(indices) + i: i for i in range(len(caches))},
        is_ring=np.repeat([kv.is_ring for kv in kvs], 2).astype(np.int32),
    )
    return jax.tree.unflatten(structure, moved)


@jax.jit
def _move(kv: KV, length: Array, path: Array, count: Array) -> KV:
    read = jax.vmap(jax.vmap(lambda head, index: head.at[index].get(mode="clip")))
    index = length[:, None] + path
    index = _per_head(index % kv.keys.shape[2] if kv.is_ring else index, kv.keys)
    return jax.tree.map(
        lambda cache: write_entries(cache, length, count, read(cache, index), kv.is_ring), kv
    )
