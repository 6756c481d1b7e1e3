"""One layer's key-value cache: where its entries lie, and how an accepted path is kept."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from specdec.ops import native as kernels
from specdec.ops.pages import PageTable, Pools, capacity_of, read_entries, write_entries

NATIVE_CACHES = ("float32", "float16")
"""The types of keys and values that the CPU kernels read. What overflows float16 is clipped."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KV:
    """Keys and values, of shape `[B, Hkv, capacity, D]` unless there is a `table`."""

    keys: Pools
    values: Pools
    is_ring: bool = dataclasses.field(default=False, metadata={"static": True})
    """Entry `i` lies at `i % capacity`, where it replaces one that has left the attention window.

    The capacity must cover the window and the live slots. Committed entries cannot be taken back.
    """
    table: PageTable = None
    """Each row's pages, if the keys and values are pools. See `ops.pages`. A ring has none."""
    pool: Hashable = dataclasses.field(default=None, metadata={"static": True})
    """A tag for whoever hands out the pools."""

    @property
    def capacity(self) -> int:
        return capacity_of(self.keys, self.table)

    def written(self, first: Array, count: Array, keys: Array, values: Array) -> "KV":
        """With each row's leading `count` of `[B, Hkv, T, D]` entries, from entry `first` on."""
        keys, values = (
            write_entries(old, self.table, first, count, new, self.is_ring)
            for old, new in ((self.keys, keys), (self.values, values))
        )
        return dataclasses.replace(self, keys=keys, values=values)


def table_operand(kvs: Sequence[KV], rows: int) -> Int[Array, "B W"]:
    """The table that the layers of a cache share. For the kernels, none is one without columns."""
    tables = [kv.table for kv in kvs if kv.table is not None]
    return tables[0] if tables else jnp.zeros((rows, 0), jnp.int32)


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
      regime: For the caller's rotary embedding, if that depends on the length of the text.
      shares_window: If True, every token's window starts where that of a token at `length` does.
    """

    length: Int[Array, " B"]
    start: Int[Array, " B"]
    count: Int[Array, " B"]
    parents: Int[Array, "B S"]
    positions: Int[Array, "B T"]
    is_causal: bool = dataclasses.field(default=True, metadata={"static": True})
    is_chain: bool = dataclasses.field(default=False, metadata={"static": True})
    regime: Int[Array, " B"] | None = None
    shares_window: bool = dataclasses.field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """Takes the place of a `Layout` in a pass without a cache. Every token must see itself."""

    positions: Int[Array, "B T"]
    mask: Bool[Array, "B T T"]
    """Whether the first token sees the second."""
    window_ends: Int[Array, "B T"] | None = None
    """The position that each token's window counts back from. By default, its own."""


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


@functools.partial(jax.jit, static_argnames="native")
def _keep_path(
    kvs: tuple[KV, ...], length: Array, path: Array, count: Array, native: bool
) -> tuple[KV, ...]:
    if not native:
        return tuple(_move(kv, length, path, count) for kv in kvs)
    caches = [cache for kv in kvs for cache in (kv.keys, kv.values)]
    indices = [x.astype(jnp.int32) for x in (length, path, count, table_operand(kvs, len(length)))]
    moved = kernels.call(
        "specdec_keep_path",
        [jax.ShapeDtypeStruct(cache.shape, cache.dtype) for cache in caches],
        [*indices, *caches],
        aliases={len(indices) + i: i for i in range(len(caches))},
        is_ring=np.repeat([kv.is_ring for kv in kvs], 2).astype(np.int32),
    )
    layers = zip(kvs, moved[::2], moved[1::2], strict=True)
    return tuple(dataclasses.replace(kv, keys=keys, values=values) for kv, keys, values in layers)


@jax.jit
def _move(kv: KV, length: Array, path: Array, count: Array) -> KV:
    index = length[:, None] + path
    index = index % kv.capacity if kv.is_ring else index
    return kv.written(
        length, count, *(read_entries(x, kv.table, index) for x in (kv.keys, kv.values))
    )
