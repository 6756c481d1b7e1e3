"""Runs the scheduler in the caller's thread, for prompts that are all known at the start."""

import contextlib
import dataclasses
import zlib
from collections.abc import Generator
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import Mesh

from specdec.contracts import Drafter, Model, Verifier
from specdec.decoding import compiling, hosts, parallel
from specdec.decoding.decode import make_decoder
from specdec.decoding.loop import Decoder
from specdec.decoding.notices import Tally
from specdec.decoding.shared import SharedState
from specdec.errors import check_integer
from specdec.models.sharding import mesh_of
from specdec.processors.matching import Compiled
from specdec.prompting import inputs
from specdec.results import Result
from specdec.runtime import sizing
from specdec.runtime.form import Form, kind_of
from specdec.runtime.request import Options, Request
from specdec.runtime.scheduler import Scheduler
from specdec.runtime.sequence import Sequence
from specdec.runtime.transcriptions import sequence_for

DEFAULT_BATCH = 8


def prepare(
    target: Model,
    prompts: list[Any],
    *,
    drafter: Drafter | None = None,
    verifier: Verifier | None = None,
    batch_size: int | None = None,
    **options: Any,
) -> tuple[Decoder, list[Request], Form]:
    """Checks the options of `generate`, and makes all hosts agree on the seeds."""
    decoder = make_decoder(target, drafter, verifier)
    if batch_size is not None:
        check_integer("batch_size", batch_size, 1)
    requests = Options(**options).requests(target, prompts)
    if hosts.spans_hosts(decoder):
        hosts.check_same_on_hosts(decoder, ([*map(_summary, requests)], batch_size))
        seeds = hosts.from_first_host(decoder, np.array([x.seed for x in requests], np.uint64))
        pairs = zip(requests, seeds.tolist(), strict=True)
        requests = [dataclasses.replace(request, seed=seed) for request, seed in pairs]
    decoder, shards = on_devices(decoder), sizing.shards_of(decoder)
    rows = batch_size or min(len(requests), DEFAULT_BATCH * shards)
    capacity = inputs.bucket(target, max(request.size for request in requests))
    return decoder, requests, Form(rows + -rows % shards, capacity).widened(requests)


def on_devices(decoder: Decoder) -> Decoder:
    mesh = cast(Mesh | None, mesh_of(decoder))
    return decoder if mesh is None else parallel.spread(decoder, mesh)


def schedule(
    target: Model, prompts: list[Any], *, shared: SharedState | None = None, **options: Any
) -> tuple[list[Sequence], Scheduler]:
    """Checks the options of `generate`. Returns each prompt's sequence, and what decodes them."""
    decoder, requests, form = prepare(target, prompts, **options)
    sequences = [sequence_for(decoder, request, target.max_context) for request in requests]
    sizes = sizing.fit(decoder, form, sequences[0], None, is_open=False)
    scheduler = Scheduler(decoder, *sizes, shared=shared)
    kinds = [*dict.fromkeys(kind_of(x.request.sampling) for x in sequences)]
    # The longest answers go first, so that the batch stays full for as long as possible.
    for sequence in sorted(
        sequences, key=lambda x: (kinds.index(kind_of(x.request.sampling)), -x.request.budget)
    ):
        scheduler.add(sequence)
    compiling.make_room()
    return sequences, scheduler


def run(scheduler: Scheduler, is_streamed: bool = False) -> Generator[Sequence, None, None]:
    """Yields sequences as they grow or fail."""
    try:
        while scheduler.is_busy:
            yield from scheduler.step(scheduler.streamed_rounds if is_streamed else None)
    finally:
        scheduler.release()


def in_order(
    sequences: list[Sequence], scheduler: Scheduler, tally: Tally | None = None
) -> Generator[Result | BaseException, None, None]:
    """Yields each one's result or error, as soon as it and those before it have ended."""
    pending = sequences[::-1]
    sequences.clear()  # So that each is freed once its result has been taken.
    with contextlib.closing(run(scheduler)) as updates:
        for sequence in updates:
            if tally and sequence.has_ended:
                tally.add(1)
            while pending and pending[-1].has_ended:
                ended = pending.pop()
                yield ended.error or ended.result()


def _summary(request: Request) -> tuple[Any, ...]:
    """What hosts compare. A table is too long to print."""
    leaves = [*jax.tree.leaves(request.processors), request.prediction, request.speculate]
    tables = (x.digest if isinstance(x, Compiled) else np.asarray(x).tobytes() for x in leaves)
    settings = request.sampling, request.eos_ids.tolist(), request.stops, request.top_logprobs
    return request.prompt, request.budget, settings, *map(zlib.crc32, tables)
