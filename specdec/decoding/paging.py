"""Puts the KV caches of a state into pools of pages that outlive it.

Inside a program, each paged `ops.KV` and `Taps` holds its pools and the rows' table. Between
programs the pools are kept apart, so what is left of a state is small and has its rows on axis 0.
One page number means the same tokens in every pool: the target's, the taps' and the drafter's.
"""

import dataclasses
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specdec import ops
from specdec.contracts import Cache, Model, Taps
from specdec.contracts.model import ModelWrapper
from specdec.errors import SpecdecError
from specdec.ops import native
from specdec.ops.pages import PAGE, read_block, write_entries
from specdec.pytrees import pytree, static

TARGET, TAPS, DRAFTER = range(3)
"""The numbers of the pools. A drafter's caches follow each other from `DRAFTER` on."""

Pools: TypeAlias = dict[int, list[Any]]
"""By number, the layers of each paged cache, without a table."""

_T = TypeVar("_T")


class Pool(NamedTuple):
    """What the layers of one paged cache are tagged with."""

    number: int
    slots: int
    """How far beyond the text it may be written."""
    is_split: bool
    """Whether its heads are split over a mesh's `model` axis."""


@pytree
class _Absent:
    """Holds a layer's place in a state."""

    number: int = static()


class Pager:
    """Hands out the pools in turn while a program is traced.

    Without `pools`, it makes up ones of a single page, from which their shapes can be learnt.
    """

    def __init__(self, pools: Pools | None, table: Int[Array, "B W"], first: int = TARGET) -> None:
        self._pools, self._table, self._number = pools, table, first
        self.layers = 0
        """How many it has handed out."""

    def cache(self, model: Model, batch: int, capacity: int, slots: int) -> Cache:
        """`model.init_cache`, in pages as far as the model allows."""
        cache, inner = model.init_cache(batch, capacity, slots), model
        while isinstance(inner, ModelWrapper):
            inner = inner.model
        return self.paged(cache, slots, getattr(inner, "is_split", False), model.is_paged)

    def paged(self, tree: _T, slots: int = 0, is_split: bool = False, wanted: bool = True) -> _T:
        pool, self._number = Pool(self._number, slots, is_split), self._number + 1
        given = iter((self._pools or {}).get(pool.number, ()))

        def page(node: Any) -> Any:
            if not (wanted and _is_layer(node)) or getattr(node, "is_ring", False):
                return node
            if self._pools is None:
                node = jax.tree.map(lambda x: jnp.zeros(_sized(x, 1, 1), x.dtype), node)
            else:
                node = next(given)
            self.layers += 1
            return dataclasses.replace(node, table=self._table, pool=pool)

        return jax.tree.map(page, tree, is_leaf=_is_layer)


def split(state: _T) -> tuple[Pools, _T]:
    """The pools that a state holds, and the state without them."""
    pools: Pools = {}

    def take(node: Any) -> Any:
        if not _is_layer(node) or node.pool is None:
            return node
        pools.setdefault(node.pool.number, []).append(dataclasses.replace(node, table=None))
        return _Absent(node.pool.number)

    return pools, jax.tree.map(take, state, is_leaf=_is_layer)


def join(pools: Pools, table: Int[Array, "B W"], state: _T) -> _T:
    """Undoes `split`, with these pages for the rows."""
    layers = {number: iter(pool) for number, pool in pools.items()}

    def give(node: Any) -> Any:
        if not isinstance(node, _Absent):
            return node
        return dataclasses.replace(next(layers[node.number]), table=table)

    return jax.tree.map(give, state, is_leaf=lambda node: isinstance(node, _Absent))


def check_owned(pools: Pools, pager: Pager, drafter: Any) -> None:
    if sum(map(len, pools.values())) != pager.layers:
        raise SpecdecError(
            f"The state of {type(drafter).__name__} must hold each cache from `context.new_cache` "
            "once, and not the target's cache or `context.hidden`, whose pages belong to all "
            "rows. Read those from the context of each call."
        )


def allocate(templates: Pools, shards: int, pages: int, *, is_lazy: bool) -> Pools:
    """Pools like these. Lazy ones are not cleared, so the system backs only the pages in use."""
    leaves, structure = jax.tree.flatten(templates)
    shapes = [jax.ShapeDtypeStruct(_sized(x, shards, pages), x.dtype) for x in leaves]
    if is_lazy and shapes:
        return jax.tree.unflatten(structure, native.call("specdec_reserve", shapes, []))
    return jax.tree.unflatten(structure, [jnp.zeros(x.shape, x.dtype) for x in shapes])


def copy_page(pools: Pools, source: Int[Array, " shards"], goal: Int[Array, " shards"]) -> Pools:
    """Copies one page within each shard's pools."""

    def copy(pool: Array) -> Array:
        if len(pool) == 1:  # This compiles six times as fast.
            page = lax.dynamic_slice_in_dim(pool, source[0] * PAGE, PAGE, axis=2)
            return lax.dynamic_update_slice_in_dim(pool, page, goal[0] * PAGE, axis=2)
        page = read_block(pool, source[:, None], 0, PAGE)
        return write_entries(pool, goal[:, None], 0 * goal, 0 * goal + PAGE, page)

    return jax.tree.map(copy, pools)


def _is_layer(node: Any) -> bool:
    return isinstance(node, ops.KV | Taps)


def _sized(like: Any, shards: int, pages: int) -> tuple[int, ...]:
    return shards, like.shape[1], pages * PAGE, like.shape[3]
