"""The state on the device, and the programs that change it, on any mesh.

A prompt is prefilled in a *narrow* state, which has one row for each shard of the mesh's `data`
axis, and is then inserted into the batch. Both use the same pools. A running program cannot be
stopped, so each takes a bound that is data, and is entered again and again with its state donated.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from specdec.contracts import State
from specdec.decoding import paging, parallel
from specdec.decoding.loop import Decoded, Decoder, Inputs, LoopState
from specdec.decoding.prefill import Prefilled, Prefiller, tentative_slots
from specdec.decoding.statistics import Report
from specdec.decoding.stopping import Finish
from specdec.models.sharding import mesh_of
from specdec.ops.rows import pick, select_rows
from specdec.pytrees import Flat, pytree, static
from specdec.runtime import guidance, sizing
from specdec.runtime.form import Form
from specdec.runtime.sequence import Sequence

SLICE_TOKENS = 128
"""A slice starts no round once a row has gained more."""

Rows = Mapping[int, Sequence]
_Step = tuple[paging.Pools, Any, Any]


class Call(NamedTuple):
    """The arguments of `parallel.step`."""

    program: Callable[..., _Step]
    mesh: Any
    common: Any
    pools: paging.Pools
    state: Any
    given: Any


class Batch:
    """The pools and the running rows' state. The states that it takes and gives hold no pools."""

    def __init__(self, decoder: Decoder, form: Form, memory: sizing.Memory) -> None:
        self.decoder, self.form, self.memory = decoder, form, memory
        self.shards, self._mesh = sizing.shards_of(decoder), mesh_of(decoder)
        if self._mesh is None:  # Otherwise each number would be sent again in every round.
            decoder = jax.tree.map(
                lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), decoder
            )
        self._decoder, self._prefiller = Flat.of(decoder), Flat.of(decoder.prefiller(form.capacity))
        self._pools: paging.Pools = {}
        self.state: Any = None

    @property
    def width(self) -> int:
        return 0 if self.state is None else len(self.state.finish)

    @property
    def each(self) -> int:
        """The rows of one shard."""
        return self.form.rows // self.shards

    @property
    def is_intact(self) -> bool:
        """False if a program has failed after taking the pools."""
        return not any(pool.is_deleted() for pool in jax.tree.leaves(self._pools))

    def begin(self, rows: Rows, given: Inputs, cache: Any, reuse: np.ndarray) -> Prefilled:
        """Empty caches, or a prefix's `cache`. `reuse` has the rows of `Prefill.reuse`."""
        if self.memory.pools and not self._pools:
            like = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.memory.pools)
            size = _Size(self.memory.pages + 1, sizing.is_lazy(self.decoder))
            self._run(_allocate, (self._prefiller, like, size), None, reuse)
        given_all = self._table(rows), given.prompts, given.written, cache, reuse
        return self._run(_begin, self._prefiller, None, given_all)[0]

    def read(self, rows: Rows, given: Inputs, prefilled: Prefilled, stop: int) -> Prefilled:
        """The target's prefill, up to position `stop`."""
        # Without the drafter's pools, the program serves any drafter.
        own = {n: pool for n, pool in self._pools.items() if n < paging.DRAFTER}
        common, texts = (self._prefiller, stop), (self._table(rows), given.prompts, given.budgets)
        return jax.block_until_ready(self._run(_read, common, prefilled, texts, own)[0])

    def start(
        self, rows: Rows, given: Inputs, prefilled: Prefilled, shared: State, earlier: Any
    ) -> LoopState:
        """Initializes the drafter. `earlier` is None, or a prefix's state of it and the lengths."""
        return self._run(
            _start, self._decoder, prefilled, (self._table(rows), given, shared, earlier)
        )[0]

    def read_prompt(self, rows: Rows, state: Any, shared: State, stop: int, joins: int) -> Any:
        common, given = (self._decoder, stop, joins), (self._table(rows), shared)
        return jax.block_until_ready(self._run(_read_prompt, common, state, given)[0])

    def new_shared(self) -> State:
        return self._run(_new_shared, self._decoder, None, None, {})[0]

    def copied(self, narrow: Any) -> Any:
        return self._run(_copied, None, None, narrow, {})[0]

    def extract(self, row: int) -> LoopState:
        """A narrow copy that has this row in its shard."""
        if self.width == self.shards:
            return self.copied(self.state)
        return self._taken(np.full((self.shards, 1), row % (self.width // self.shards)))

    def insert(self, narrow: LoopState, rows: Mapping[int, int]) -> None:
        """Writes the rows of these shards over the given rows, so not even a NaN is left."""
        each = self.each
        if self.width < self.form.rows:
            # Copies, unlike zeros, are a state that any plug-in can read.
            self.state = self.state or narrow
            self.state = self._taken(np.zeros((self.shards, each)))
        places = [rows[shard] % each if shard in rows else each for shard in range(self.shards)]
        given = narrow, np.array(places, np.int32)
        self.state = self._run(_inserted, None, self.state, given, {})[0]

    def advance(
        self, rows: Rows, shared: State, rounds: int, until_one_ends: bool, is_open: bool
    ) -> tuple[Decoded, State]:
        """Runs a slice of rounds in these rows. Returns what it added, and the shared state."""
        running = np.array([row in rows for row in range(self.width)])
        room = _most_tokens(self.decoder, self.form.capacity)
        guides, _anchors = guidance.for_slice(self.form, rows, self.width, room, is_open)
        common = self._decoder, rounds, until_one_ends
        given = self._table(rows, self.width), running, guides
        (self.state, shared), news = self._run(_advance, common, (self.state, shared), given)
        return jax.tree.map(np.asarray, news), shared  # It waits, so the anchors last long enough.

    def slice_call(self, sample: Sequence) -> Call:
        """What `advance` runs on a full batch, as shapes. It allocates nothing."""

        def filled(decoder: Decoder) -> tuple[paging.Pools, Any]:
            batch, rows = Batch(decoder, self.form, self.memory), {0: sample}
            given, reuse = self.form.pack(rows, self.shards), np.zeros((self.shards, 3), np.int32)
            shared = batch.new_shared() if self.memory.scopes else None
            prefilled = batch.begin(rows, given, None, reuse)
            batch.insert(batch.start(rows, given, prefilled, shared, None), {})
            return batch._pools, (batch.state, shared)

        pools, state = jax.eval_shape(filled, self.decoder)
        given = self._table({}, self.form.rows), np.ones(self.form.rows, bool), guidance.Guidance()
        return Call(_advance, self._mesh, (self.decoder, 1, False), pools, state, given)

    def report(self, row: int) -> Report:
        if not self.memory.has_reports:
            return Report({})
        table, each = self._table({}, self.width), self.width // self.shards
        given = table, self.state, np.full((self.shards, 1), row % each, np.int32)
        found = self._run(_report, self._decoder, None, given)[1]
        return Report({name: np.asarray(x)[row // each] for name, x in found.items()})

    def release(self) -> None:
        self._pools, self.state = {}, None

    def _taken(self, index: np.ndarray) -> LoopState:
        return self._run(_taken, None, None, (self.state, index.astype(np.int32)), {})[0]

    def _table(self, rows: Rows, width: int | None = None) -> np.ndarray:
        shape = width or self.shards, max(self.memory.pages_for(self.form.capacity), 1)
        table = np.zeros(shape, np.int32)
        for row, sequence in rows.items():
            table[row, : len(sequence.pages)] = sequence.pages
        return table

    def _run(
        self, program: Callable[..., _Step], common: Any, state: Any, given: Any, pools: Any = None
    ) -> tuple[Any, Any]:
        pools = self._pools if pools is None else pools
        pools, state, news = parallel.step(program, self._mesh, common, pools, state, given)
        self._pools = self._pools | pools
        return state, news


# The programs. See `parallel.step` for their signature.


@pytree
class _Size:
    pages: int = static()
    is_lazy: bool = static()


def _allocate(common: Any, pools: paging.Pools, state: None, shards: jax.Array) -> _Step:
    _, like, size = common
    return paging.allocate(like, len(shards), size.pages, is_lazy=size.is_lazy), None, None


def _begin(prefiller: Prefiller, pools: paging.Pools, state: None, given: Any) -> _Step:
    (table, prompts, written, cache, reuse), target = given, prefiller.target
    length, source, goal = reuse.T
    if cache is not None:
        pools = paging.copy_page(pools, source, goal)
    prefilled = prefiller.allocate(prompts, written, paging.Pager(pools, table))
    if cache is not None:
        cache = paging.join(pools, table, cache)
        rewound = target.rewind_cache(cache, length)
        cache = cache if rewound is None else rewound
        if len(length) > 1:
            cache = select_rows(length > 0, cache, prefilled.cache)
        prefilled = Prefilled(cache, prefilled.taps, length)
    if parallel.in_step(mesh_of(target)):  # XLA splits a cache only in a program that uses it.
        prefilled = prefiller.read(prefilled, prompts, length, 0)
    changed, prefilled = paging.split(prefilled)
    return pools | changed, prefilled, None


def _read(common: Any, pools: paging.Pools, prefilled: Prefilled, given: Any) -> _Step:
    (prefiller, stop), (table, prompts, budgets) = common, given
    read = prefiller.read(paging.join(pools, table, prefilled), prompts, budgets, stop)
    return *paging.split(read), None


def _start(decoder: Decoder, pools: paging.Pools, prefilled: Prefilled, given: Any) -> _Step:
    table, inputs, shared, earlier = given
    pager = paging.Pager(pools, table, paging.DRAFTER)
    state = decoder.begin(inputs, paging.join(pools, table, prefilled), _own(shared), pager)
    if earlier is not None:
        kept, length = earlier
        state = decoder.reuse_prefix(
            state, paging.join(paging.split(state)[0], table, kept), length
        )
    if parallel.in_step(mesh_of(decoder)):
        state = decoder.read_prompt(state, 0)
    return *paging.split(dataclasses.replace(state, shared=None)), None


def _read_prompt(common: Any, pools: paging.Pools, state: LoopState, given: Any) -> _Step:
    (decoder, stop, joins), (table, shared) = common, given
    state = dataclasses.replace(paging.join(pools, table, state), shared=_own(shared))
    state = decoder.read_prompt(state, stop, joins)
    return *paging.split(dataclasses.replace(state, shared=None)), None


def _most_tokens(decoder: Decoder, capacity: int) -> int:
    """That a slice can add to a row."""
    return SLICE_TOKENS + tentative_slots(capacity, decoder.drafter.slots)


def _advance(common: Any, pools: paging.Pools, carry: Any, given: Any) -> _Step:
    (decoder, rounds, until_one_ends), (before, shared) = common, carry
    table, running, guides = given
    finish = jnp.where(running, int(Finish.RUNNING), int(Finish.STOP)).astype(jnp.int32)
    state = dataclasses.replace(
        paging.join(pools, table, before), finish=finish, shared=_own(shared)
    )
    width = _most_tokens(decoder, state.history.tokens.shape[1])
    state = decoder.finish_full_rows(state).logging(width)
    state = decoder.advance(guides.added_to(state), rounds, SLICE_TOKENS, until_one_ends)
    state = guides.taken_from(state)
    news = dataclasses.replace(state.logged({}), rounds=state.rounds - before.rounds)
    pools, after = paging.split(dataclasses.replace(state, shared=None, log=None))
    if jax.tree.leaves(shared) and len(running) > 1:  # The rows of other scopes have only paused.
        after = dataclasses.replace(
            after, drafter=select_rows(running, after.drafter, before.drafter)
        )
    return pools, (after, jax.tree.map(lambda x: x[None], state.shared)), news


def _report(decoder: Decoder, pools: paging.Pools, state: None, given: Any) -> _Step:
    table, rows, index = given
    report = decoder.report(paging.join(pools, table, rows))
    return pools, None, _taken(None, {}, None, (report, index))[1]


def _new_shared(decoder: Decoder, pools: paging.Pools, state: None, given: None) -> _Step:
    """Each shard that runs a loop of its own has a copy, along a new first axis."""
    return pools, jax.tree.map(lambda x: jnp.asarray(x)[None], decoder.init_shared()), None


def _own(shared: State) -> State:
    return jax.tree.map(lambda x: x[0], shared)


def _copied(common: None, pools: paging.Pools, state: None, narrow: Any) -> _Step:
    return pools, jax.tree.map(jnp.copy, narrow), None


def _taken(common: None, pools: paging.Pools, state: None, given: Any) -> _Step:
    rows, index = given

    def take(x: jax.Array) -> jax.Array:
        return lax.collapse(pick(_by_shard(x, len(index)), index), 0, 2)

    return pools, jax.tree.map(take, rows), None


def _inserted(common: None, pools: paging.Pools, state: LoopState, given: Any) -> _Step:
    narrow, places = given
    write = jax.vmap(lambda rows, place, new: rows.at[place].set(new, mode="drop"))

    def insert(old: jax.Array, new: jax.Array) -> jax.Array:
        return write(_by_shard(old, len(places)), places, new.astype(old.dtype)).reshape(old.shape)

    return pools, jax.tree.map(insert, state, narrow), None


def _by_shard(x: jax.Array, shards: int) -> jax.Array:
    return x.reshape(shards, len(x) // shards, *x.shape[1:])
