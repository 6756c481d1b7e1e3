"""The scheduler with its steps in the caller's hands, so that prefill and rounds can be timed."""

from collections.abc import Iterator
from typing import Any

from specdec.contracts import Model
from specdec.decoding import compiling, slices
from specdec.decoding.loop import Decoder
from specdec.decoding.shared import SharedState
from specdec.prompting import inputs, sources
from specdec.pytrees import tree_bytes
from specdec.results import Result
from specdec.runtime import inline, phases, sizing
from specdec.runtime.form import Form
from specdec.runtime.request import check_options, one_prompt
from specdec.runtime.scheduler import Scheduler
from specdec.runtime.sequence import Sequence
from specdec.runtime.warming import warm_up


class Job:
    """Prompts for one batch. Call `run`, or `start` and then `advance` until `finished`.

    Attributes:
        rounds: How many it has run.
    """

    def __init__(
        self, decoder: Decoder, sequences: list[Sequence], form: Form, shared: SharedState | None
    ) -> None:
        self.decoder, self.sequences = decoder, sequences
        self._sizes = sizing.fit(decoder, form, sequences[0], None, is_open=False)
        self._scheduler = Scheduler(decoder, *self._sizes, shared=shared)
        self.rounds = 0
        for sequence in sequences:
            self._scheduler.add(sequence)

    @property
    def form(self) -> Form:
        """Jobs of one decoder with equal forms run the same programs."""
        return self._sizes[0]

    @property
    def nbytes(self) -> int:
        """The memory that its rows use if each runs to its limit."""
        form, memory = self._sizes
        pages = sum(sorted(memory.pages_for(x.size) for x in self.sequences)[-form.rows :])
        return form.rows * memory.row_bytes + pages * memory.page_bytes + tree_bytes(memory.shared)

    @property
    def learns(self) -> bool:
        """Whether its drafter learns from one request for the next."""
        return bool(self._sizes[1].scopes) and self.decoder.gives_plain_tokens

    @property
    def finished(self) -> bool:
        return not self._scheduler.is_busy

    @property
    def is_waiting(self) -> bool:
        """Whether a prompt has yet to be prefilled."""
        return bool(self._scheduler.waiting)

    @property
    def newcomers(self) -> int:
        """How many prompts are prefilled, and have no token yet."""
        return sum(not x.length and self._scheduler.is_running(x) for x in self.sequences)

    def warm_up(self, *, clocked: bool = False) -> None:
        """Compiles its programs, on a prompt of no meaning and with a shared state of its own.

        With `clocked`, those of `clock_round`.
        """
        scheduler = Scheduler(self.decoder, *self._sizes)
        scheduler.batch.program = phases.advance if clocked else slices.advance
        warm_up(scheduler, self.sequences[0].request)

    def run(self) -> list[Result]:
        self.start()
        while not self.finished:
            self.advance(None)
        return self.results()

    def start(self) -> None:
        """Prefills the prompts, and returns when that is done."""
        self._scheduler.prefill()

    def advance(self, rounds: int | None) -> None:
        """Runs one slice of up to `rounds` rounds, and returns when it is done."""
        self._scheduler.prefill()
        before = [sequence.rounds for sequence in self.sequences]
        for sequence in self._scheduler.decode(rounds):
            if sequence.error is not None:
                raise sequence.error
        self.rounds += max(x.rounds - old for x, old in zip(self.sequences, before, strict=True))
        if self.finished:
            self._scheduler.release()

    def clock_round(self) -> phases.Phases | None:
        """Runs the next round, and reads the clock between its phases. It takes no mesh."""
        phases.take()
        self._scheduler.batch.program = phases.advance
        try:
            self.advance(1)
        finally:
            self._scheduler.batch.program = slices.advance
        return phases.take()

    def length(self, row: int) -> int:
        """How many tokens the answer to that prompt has so far."""
        return self.sequences[row].length

    def tokens(self, row: int) -> list[int]:
        return self.sequences[row].tokens[: self.length(row)]

    def results(self) -> list[Result]:
        return [sequence.result() for sequence in self.sequences]


def plan(
    target: Model,
    prompts: list[Any],
    *,
    shared: SharedState | None = None,
    refill: bool = False,
    **options: Any,
) -> Iterator[Job]:
    """Jobs of one shape, for the options of `generate`. Without `shared`, each is cold.

    With `refill` there is one job, in which a prompt enters whenever a row is free.
    """
    decoder, requests, form = inline.prepare(target, prompts, **options)
    for request in requests:
        sources.check_one_window(request.prompt)
    sequences = [Sequence(decoder, request, target.max_context) for request in requests]
    compiling.make_room()
    size = len(sequences) if refill else form.rows
    starts = range(0, len(sequences), size)
    return (Job(decoder, sequences[first : first + size], form, shared) for first in starts)


def single_job(caller: str, target: Model, prompt: inputs.Prompt, options: dict[str, Any]) -> Job:
    listed = one_prompt(caller, prompt)
    check_options(caller, options)
    return next(plan(target, listed, **options))
