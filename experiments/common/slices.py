"""The arguments of the program that runs a slice of rounds, as shapes that it compiles for."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from specdec import Model
from specdec.decoding import parallel, slices, top_logprobs
from specdec.models.sharding import mesh_of
from specdec.processors.batching import Layout
from specdec.runtime import inline, sizing
from specdec.runtime.batch import Batch
from specdec.runtime.sequence import Sequence


class Call(NamedTuple):
    """The arguments of `parallel.step`."""

    program: Any
    mesh: Any
    common: Any
    pools: Any
    state: Any
    given: Any


class _TracedBatch(Batch):
    """Runs under `eval_shape`, where `parallel.step` cannot: compiler options forbid nesting."""

    def _run(
        self, program: Any, common: Any, state: Any, given: Any, pools: Any = None
    ) -> tuple[Any, Any]:
        step = jax.jit(parallel.step.__wrapped__, static_argnums=(0, 1))
        pools = self.pools if pools is None else pools
        pools, state, news = step(program, self._mesh, common, pools, state, given)
        self.pools = self.pools | pools
        return state, news


def call_for(
    target: Model, rows: int, capacity: int, engine_bytes: int | None = None, **options: Any
) -> Call:
    """The slice of `generate` with these options, or that of an `Engine` with so much memory."""
    decoder, requests, form = inline.prepare(
        target, [[0]], batch_size=rows, max_new_tokens=capacity - 1, **options
    )
    if engine_bytes:
        stages = {"processors": Layout.standard(target), "top_logprobs": top_logprobs.USUAL}
        form = dataclasses.replace(form, **stages)
    sample = Sequence(decoder, requests[0], capacity if engine_bytes else target.max_context)
    sizes = sizing.fit(decoder, form, sample, engine_bytes, is_open=bool(engine_bytes))
    form, memory = sizes

    def filled(decoder: Any) -> tuple[Any, ...]:
        batch, rows = _TracedBatch(decoder, form, memory), {0: sample}
        given, reuse = form.pack(rows, batch.shards), np.zeros((batch.shards, 3), np.int32)
        shared = batch.new_shared() if memory.scopes else None
        prefilled = batch.begin(rows, given, None, reuse)
        batch.insert(batch.start(rows, given, prefilled, shared, None), {})
        return batch.pools, (batch.state, shared)

    given = (
        Batch(decoder, form, memory).table({}, form.rows),
        np.ones(form.rows, bool),
        slices.Guidance(),
    )
    pools, state = jax.eval_shape(filled, decoder)
    return Call(slices.advance, mesh_of(decoder), (decoder, 1, False, 0), pools, state, given)
