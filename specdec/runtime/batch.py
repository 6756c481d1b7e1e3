"""The state on the device, on any mesh.

A prompt is prefilled in a *narrow* state, which has one row for each shard of the mesh's `data`
axis, and is then inserted into the batch. Both use the same pools.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from specdec.contracts import State
from specdec.decoding import paging, parallel, slices
from specdec.decoding.loop import Decoder
from specdec.decoding.prefill import Prefilled
from specdec.decoding.state import Decoded, Inputs, LoopState
from specdec.decoding.statistics import Report
from specdec.models.sharding import mesh_of
from specdec.pytrees import Flat
from specdec.runtime import guidance, sizing
from specdec.runtime.form import Form
from specdec.runtime.sequence import Sequence

Rows = Mapping[int, Sequence]
_ON_HOST = int | float | np.ndarray | np.generic


class Batch:
    """The pools and the running rows' state. The states that it takes and gives hold no pools."""

    def __init__(self, decoder: Decoder, form: Form, memory: sizing.Memory) -> None:
        self.form, self.memory = form, memory
        self.shards, self._mesh = sizing.shards_of(decoder), mesh_of(decoder)
        self.pools: paging.Pools = {}
        self.state: Any = None
        self.program: Callable[..., slices.Step] = slices.advance
        self.use(decoder)

    def use(self, decoder: Decoder) -> None:
        """Takes plug-ins of the shapes that the pools were made for. The rows are dropped."""
        self.decoder, self.state = decoder, None
        if self._mesh is None:  # Otherwise each number would be sent again in every round.
            decoder = jax.tree.map(
                lambda x: jax.device_put(x) if isinstance(x, _ON_HOST) else x, decoder
            )
        self._decoder = Flat.of(decoder)
        self._prefiller = Flat.of(decoder.prefiller(self.form.capacity))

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
        return not any(pool.is_deleted() for pool in jax.tree.leaves(self.pools))

    def begin(self, rows: Rows, given: Inputs, cache: Any, reuse: np.ndarray) -> Prefilled:
        """Empty caches, or a prefix's `cache`. `reuse` has the rows of `Prefill.reuse`."""
        if self.memory.pools and not self.pools:
            like = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.memory.pools)
            size = slices.Size(self.memory.pages + 1, sizing.is_lazy(self.decoder))
            self._run(slices.allocate, (self._prefiller, like, size), None, reuse)
        given_all = self.table(rows), given.prompts, given.written, cache, reuse
        return self._run(slices.begin, self._prefiller, None, given_all)[0]

    def read(self, rows: Rows, given: Inputs, prefilled: Prefilled, stop: int) -> Prefilled:
        """The target's prefill, up to position `stop`."""
        # Without the drafter's pools, the program serves any drafter.
        own = {n: pool for n, pool in self.pools.items() if n < paging.DRAFTER}
        common, texts = (self._prefiller, stop), (self.table(rows), given.prompts, given.budgets)
        return jax.block_until_ready(self._run(slices.read, common, prefilled, texts, own)[0])

    def start(
        self, rows: Rows, given: Inputs, prefilled: Prefilled, shared: State, earlier: Any
    ) -> LoopState:
        """Initializes the drafter. `earlier` is None, or a prefix's state of it and the lengths."""
        inputs = self.table(rows), given, shared, earlier
        return self._run(slices.start, self._decoder, prefilled, inputs)[0]

    def read_prompt(self, rows: Rows, state: Any, shared: State, stop: int, joins: int) -> Any:
        common, given = (self._decoder, stop, joins), (self.table(rows), shared)
        return jax.block_until_ready(self._run(slices.read_prompt, common, state, given)[0])

    def new_shared(self) -> State:
        return self._run(slices.new_shared, self._decoder, None, None, {})[0]

    def copied(self, narrow: Any) -> Any:
        return self._run(slices.copied, None, None, narrow, {})[0]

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
        self.state = self._run(slices.inserted, None, self.state, given, {})[0]

    def advance(
        self,
        rows: Rows,
        shared: State,
        rounds: int,
        until_one_ends: bool,
        joins: int,
        is_open: bool,
    ) -> tuple[Decoded, State]:
        """Runs a slice of rounds in these rows. Returns what it added, and the shared state."""
        guides, _anchors = guidance.for_slice(self.decoder, self.form, rows, self.width, is_open)
        common = self._decoder, rounds, until_one_ends, joins
        given = self.table(rows, self.width), np.isin(np.arange(self.width), [*rows]), guides
        (self.state, shared), news = self._run(self.program, common, (self.state, shared), given)
        return jax.tree.map(np.asarray, news), shared  # It waits, so the anchors last long enough.

    def report(self, row: int) -> Report:
        if not self.memory.has_reports:
            return Report({})
        table, each = self.table({}, self.width), self.width // self.shards
        given = table, self.state, np.full((self.shards, 1), row % each, np.int32)
        found = self._run(slices.report, self._decoder, None, given)[1]
        return Report({name: np.asarray(x)[row // each] for name, x in found.items()})

    def release(self) -> None:
        self.pools, self.state = {}, None

    def _taken(self, index: np.ndarray) -> LoopState:
        return self._run(slices.taken, None, None, (self.state, index.astype(np.int32)), {})[0]

    def table(self, rows: Rows, width: int | None = None) -> np.ndarray:
        shape = width or self.shards, max(self.memory.pages_for(self.form.capacity), 1)
        table = np.zeros(shape, np.int32)
        for row, sequence in rows.items():
            table[row, : len(sequence.pages)] = sequence.pages
        return table

    def _run(
        self,
        program: Callable[..., slices.Step],
        common: Any,
        state: Any,
        given: Any,
        pools: Any = None,
    ) -> tuple[Any, Any]:
        pools = self.pools if pools is None else pools
        pools, state, news = parallel.step(program, self._mesh, common, pools, state, given)
        self.pools = self.pools | pools
        return state, news
