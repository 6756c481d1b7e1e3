"""Leads a scheduler through each of its programs, so that no request waits for the compiler."""

import dataclasses

from specdec.ops.pages import PAGE
from specdec.prompting import inputs, sources
from specdec.runtime.pages import FEWEST_TOKENS
from specdec.runtime.request import Request
from specdec.runtime.scheduler import Scheduler
from specdec.runtime.sequence import Sequence
from specdec.runtime.transcriptions import sequence_for


def blanks(
    scheduler: Scheduler, like: Request, limit: int, *, is_brief: bool = False
) -> list[list[Sequence]]:
    """Groups to run in turn: one sequence alone, and then two that reuse its prefix.

    With `is_brief`, the prompt is too short to be reused, which spares reading it.
    """
    decoder, form, scope = scheduler.decoder, scheduler.batch.form, object()
    limit = min(limit, form.capacity)
    length = 1 if is_brief else max(min(PAGE + FEWEST_TOKENS + 1, limit - 3), 1)
    blank = sources.blank(decoder.target, length)
    prompt = inputs.encode(decoder.target, blank, chat=False)
    request = dataclasses.replace(like, prompt=prompt, budget=2, stops=(), scope=scope)
    request = dataclasses.replace(request, eos_ids=0 * like.eos_ids - 1)
    return [[sequence_for(decoder, request, limit) for _ in range(count)] for count in (1, 2)]


def warm_up(scheduler: Scheduler, like: Request) -> None:
    """For a scheduler that no thread is running."""
    groups = blanks(scheduler, like, scheduler.decoder.target.max_context)
    for sequence in groups[scheduler.batch.form.rows > 1]:
        scheduler.add(sequence)
    while scheduler.is_busy:
        scheduler.step()
