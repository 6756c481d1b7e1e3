"""The program that runs a slice of rounds: its arguments as shapes, and its time for a round."""

import dataclasses
from typing import Any

from specdec import Model, SpecdecError, clock
from specdec.decoding import top_logprobs
from specdec.processors.batching import Layout
from specdec.runtime import inline, sizing
from specdec.runtime.batch import Batch, Call
from specdec.runtime.jobs import Job
from specdec.runtime.sequence import Sequence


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
    return Batch(decoder, *sizes).slice_call(sample)


def round_seconds(job: Job, rounds: int, step: int) -> float:
    """The mean over a started job's next `rounds`, which are asked for `step` at a time."""

    def played() -> int:
        return job.results()[0].stats.rounds

    def play() -> None:
        for _ in range(rounds // step):
            job.advance(step)

    before, seconds = played(), clock.timed(play)[1]
    if job.finished:
        raise SpecdecError("The decode ended early, so the timing is void.")
    return seconds / (played() - before)  # A slice also ends once it has enough tokens.
