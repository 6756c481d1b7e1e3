"""The scheduler with its steps in the caller's hands, so that prefill and rounds can be timed."""

from collections.abc import Iterator
from typing import Any

from specdec.contracts import Model
from specdec.decoding import compiling
from specdec.decoding.loop import Decoder
from specdec.decoding.shared import SharedState
from specdec.decoding.state import Inputs
from specdec.prompting import inputs, sources
from specdec.pytrees import tree_bytes
from specdec.results import Result
from specdec.runtime import guidance, inline, sizing
from specdec.runtime.form import Form
from specdec.runtime.request import check_options, one_prompt
from specdec.runtime.scheduler import Scheduler
from specdec.runtime.sequence import Sequence
from specdec.runtime.warming import warm_up


class Job:
    """At most one batch of prompts. Call `run`, or `start` and then `advance` until `finished`."""

    def __init__(
        self, decoder: Decoder, sequences: list[Sequence], form: Form, shared: SharedState | None
    ) -> None:
        self.decoder, self.sequences, self._form = decoder, sequences, form
        self._sizes = sizing.fit(decoder, form, sequences[0], None, is_open=False)
        self._scheduler = Scheduler(decoder, *self._sizes, shared=shared)
        for sequence in sequences:
            self._scheduler.add(sequence)

    @property
    def inputs(self) -> Inputs:
        """The same batch for `loop.run`, which decodes it as one program."""
        given, self._anchors = guidance.whole(self._form, dict(enumerate(self.sequences)))
        return given

    @property
    def form(self) -> Form:
        """Jobs of one decoder with equal forms run the same programs."""
        return self._sizes[0]

    @property
    def nbytes(self) -> int:
        """The memory that its rows use if each runs to its limit."""
        form, memory = self._sizes
        pages = sum(memory.pages_for(sequence.size) for sequence in self.sequences)
        return form.rows * memory.row_bytes + pages * memory.page_bytes + tree_bytes(memory.shared)

    @property
    def learns(self) -> bool:
        """Whether its drafter learns from one request for the next."""
        return bool(self._sizes[1].scopes) and self.decoder.gives_plain_tokens

    @property
    def finished(self) -> bool:
        return not self._scheduler.is_busy

    def warm_up(self) -> None:
        """Compiles its programs, on a prompt of no meaning and with a shared state of its own."""
        warm_up(Scheduler(self.decoder, *self._sizes), self.sequences[0].request)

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
        for sequence in self._scheduler.decode(rounds):
            if sequence.error is not None:
                raise sequence.error
        if self.finished:
            self._scheduler.release()

    def length(self, row: int) -> int:
        """How many tokens the answer to that prompt has so far."""
        return self.sequences[row].length

    def tokens(self, row: int) -> list[int]:
        return self.sequences[row].tokens[: self.length(row)]

    def results(self) -> list[Result]:
        return [sequence.result() for sequence in self.sequences]


def plan(
    target: Model, prompts: list[Any], *, shared: SharedState | None = None, **options: Any
) -> Iterator[Job]:
    """Jobs of one shape, for the options of `generate`. Without `shared`, each is cold."""
    decoder, requests, form = inline.prepare(target, prompts, **options)
    for request in requests:
        sources.check_one_window(request.prompt)
    sequences = [Sequence(decoder, request, target.max_context) for request in requests]
    compiling.make_room()
    starts = range(0, len(sequences), form.rows)
    return (Job(decoder, sequences[first : first + form.rows], form, shared) for first in starts)


def single_job(caller: str, target: Model, prompt: inputs.Prompt, options: dict[str, Any]) -> Job:
    listed = one_prompt(caller, prompt)
    check_options(caller, options)
    return next(plan(target, listed, **options))
