"""The decode as short programs over pools of pages, for a host that gives out rows and pages.

A running program cannot be stopped, so each takes a bound that is data, and is entered again and
again with its state donated. `parallel.step` runs them, and explains their signature.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from specdec.contracts import Processors, State
from specdec.contracts.processor import Stage
from specdec.decoding import paging, parallel
from specdec.decoding.forced import Hints
from specdec.decoding.loop import Decoder
from specdec.decoding.prefill import Prefilled, Prefiller, tentative_slots
from specdec.decoding.state import LoopState
from specdec.decoding.stopping import Finish
from specdec.models.sharding import mesh_of
from specdec.ops.rows import pick, select_rows
from specdec.pytrees import pytree, static

SLICE_TOKENS = 128
"""A slice starts no round once a row has gained more."""

Step = tuple[paging.Pools, Any, Any]


@pytree
class Size:
    pages: int = static()
    is_lazy: bool = static()


def allocate(common: Any, pools: paging.Pools, state: None, shards: jax.Array) -> Step:
    _, like, size = common
    return paging.allocate(like, len(shards), size.pages, is_lazy=size.is_lazy), None, None


def begin(prefiller: Prefiller, pools: paging.Pools, state: None, given: Any) -> Step:
    (table, prompts, written, cache, reuse), target = given, prefiller.target
    length, source, goal = reuse.T
    if cache is not None:
        pools = paging.copy_page(pools, source, goal)
    prefilled = prefiller.allocate(prompts, written, paging.Pager(pools, table))
    if cache is not None:
        cache = paging.join(pools, table, cache)
        rewound = target.rewind_cache(cache, length)
        # The other shards' rows of a snapshot are some other request's.
        cache = select_rows(length > 0, cache if rewound is None else rewound, prefilled.cache)
        prefilled = Prefilled(cache, prefilled.taps, length)
    if parallel.in_step(mesh_of(target)):  # XLA splits a cache only in a program that uses it.
        prefilled = prefiller.read(prefilled, prompts, length, 0)
    changed, prefilled = paging.split(prefilled)
    return pools | changed, prefilled, None


def read(common: Any, pools: paging.Pools, prefilled: Prefilled, given: Any) -> Step:
    (prefiller, stop), (table, prompts, budgets) = common, given
    done = prefiller.read(paging.join(pools, table, prefilled), prompts, budgets, stop)
    return *paging.split(done), None


def start(decoder: Decoder, pools: paging.Pools, prefilled: Prefilled, given: Any) -> Step:
    table, inputs, shared, earlier = given
    pager = paging.Pager(pools, table, paging.DRAFTER)
    state = decoder.begin(inputs, paging.join(pools, table, prefilled), _own(shared), pager)
    if earlier is not None:
        kept, length = earlier
        kept = paging.join(paging.split(state)[0], table, kept)
        reused = decoder.reuse_prefix(state, kept, length).drafter
        state = dataclasses.replace(state, drafter=select_rows(length > 0, reused, state.drafter))
    if parallel.in_step(mesh_of(decoder)):
        state = decoder.read_prompt(state, 0)
    return *paging.split(dataclasses.replace(state, shared=None)), None


def read_prompt(common: Any, pools: paging.Pools, state: LoopState, given: Any) -> Step:
    (decoder, stop, joins), (table, shared) = common, given
    state = dataclasses.replace(paging.join(pools, table, state), shared=_own(shared))
    state = dataclasses.replace(decoder, joins=joins).read_prompt(state, stop)
    return *paging.split(dataclasses.replace(state, shared=None)), None


@pytree
class Guidance:
    """What the host adds to the state for one slice."""

    constraints: Stage | None = None
    hints: Hints | None = None

    def added_to(self, state: LoopState) -> LoopState:
        stages = state.processors.stages + ((self.constraints,) if self.constraints else ())
        return dataclasses.replace(state, processors=Processors(stages), hints=self.hints)

    def taken_from(self, state: LoopState) -> LoopState:
        stages = state.processors.stages[: -1 if self.constraints else None]
        return dataclasses.replace(state, processors=Processors(stages), hints=None)


def most_tokens(decoder: Decoder, capacity: int) -> int:
    """That a slice can add to a row."""
    return SLICE_TOKENS + tentative_slots(capacity, decoder.drafter.slots)


def advance(common: Any, pools: paging.Pools, carry: Any, given: Any) -> Step:
    (decoder, rounds, until_one_ends, joins), (before, shared) = common, carry
    decoder = dataclasses.replace(decoder, joins=joins)
    table, running, guides = given
    finish = jnp.where(running, int(Finish.RUNNING), int(Finish.STOP)).astype(jnp.int32)
    state = dataclasses.replace(
        paging.join(pools, table, before), finish=finish, shared=_own(shared)
    )
    width = most_tokens(decoder, state.history.tokens.shape[1])
    state = decoder.finish_full_rows(state).logging(width)
    state = decoder.advance(guides.added_to(state), rounds, SLICE_TOKENS, until_one_ends)
    state = guides.taken_from(state)
    news = dataclasses.replace(state.logged({}), rounds=state.rounds - before.rounds)
    pools, after = paging.split(dataclasses.replace(state, shared=None, log=None))
    if not decoder.drafter.separates_scopes(state.shared):  # Other scopes' rows have only paused.
        after = dataclasses.replace(
            after, drafter=select_rows(running, after.drafter, before.drafter)
        )
    return pools, (after, jax.tree.map(lambda x: x[None], state.shared)), news


def report(decoder: Decoder, pools: paging.Pools, state: None, given: Any) -> Step:
    table, rows, index = given
    found = decoder.report(paging.join(pools, table, rows))
    return pools, None, taken(None, {}, None, (found, index))[1]


def new_shared(decoder: Decoder, pools: paging.Pools, state: None, given: None) -> Step:
    """Each shard that runs a loop of its own has a copy, along a new first axis."""
    return pools, jax.tree.map(lambda x: jnp.asarray(x)[None], decoder.init_shared()), None


def _own(shared: State) -> State:
    return jax.tree.map(lambda x: x[0], shared)


def copied(common: None, pools: paging.Pools, state: None, narrow: Any) -> Step:
    return pools, jax.tree.map(jnp.copy, narrow), None


def taken(common: None, pools: paging.Pools, state: None, given: Any) -> Step:
    rows, index = given

    def take(x: jax.Array) -> jax.Array:
        return lax.collapse(pick(_by_shard(x, len(index)), index), 0, 2)

    return pools, jax.tree.map(take, rows), None


def inserted(common: None, pools: paging.Pools, state: LoopState, given: Any) -> Step:
    narrow, places = given
    write = jax.vmap(lambda rows, place, new: rows.at[place].set(new, mode="drop"))

    def insert(old: jax.Array, new: jax.Array) -> jax.Array:
        return write(_by_shard(old, len(places)), places, new.astype(old.dtype)).reshape(old.shape)

    return pools, jax.tree.map(insert, state, narrow), None


def _by_shard(x: jax.Array, shards: int) -> jax.Array:
    return x.reshape(shards, len(x) // shards, *x.shape[1:])
