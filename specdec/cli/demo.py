"""specdec demo [--target=NAME --draft=NAME] [--prompt=TEXT]

Decodes one prompt plainly and speculatively, side by side. The two take turns on the machine, and
each is timed only during its own turns, after the prompt has been read.
"""

import dataclasses
import time
from typing import Any

from absl import flags
from rich.console import Console
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from specdec import inputs, jobs
from specdec.cli import options
from specdec.errors import SpecdecError
from specdec.io.escaping import for_terminal
from specdec.methods import METHODS, describe, look_up
from specdec.setups import Setup

_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Explain in simple terms how a refrigerator keeps food cold."
_GUESSED = "green"


@dataclasses.dataclass
class _Side:
    title: str
    job: jobs.Job
    text: Text = dataclasses.field(default_factory=Text)
    tokens: int = 0
    characters: int = 0
    seconds: float = 0.0

    def play_round(self) -> None:
        began = time.perf_counter()
        self.job.advance(1)
        self.seconds += time.perf_counter() - began
        tokens, guessed = self.job.tokens(0), self.job.from_drafter(0)
        for index in range(self.tokens, len(tokens)):
            new = self.job.text_so_far(0, index + 1)[self.characters :]
            self.characters += len(new)
            self.text.append(for_terminal(new), _GUESSED if guessed[index] else None)
        self.tokens = len(tokens)

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0

    def panel(self) -> Panel:
        figures = f"{self.tokens} tokens, {self.speed:.1f} tokens/s"
        return Panel(self.text, title=self.title, subtitle=figures)


def define(values: flags.FlagValues) -> None:
    options.define_setup(values, without=("batch_size",), target=_TARGET, max_new_tokens=160)
    options.define(values, "text", "prompt", "The text to answer.", _PROMPT)


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    fields: dict[str, Any] = options.setup_fields(values) | {"batch_size": 1}
    takes_draft = 1 in look_up("method", METHODS, fields["method"]).drafts
    if fields["target"] == _TARGET and fields["draft"] is None and takes_draft:
        fields["draft"] = [_DRAFT]
    setup, prompt = Setup(**fields), str(values["prompt"].value)
    if setup.max_new_tokens == 0:
        raise SpecdecError("The demo needs max_new_tokens of at least 1.")
    options.note(f"Loading {' and '.join([setup.target, *setup.draft])}")
    target = setup.load_target()
    tokens, drafts = inputs.encode(target, prompt, setup.chat), setup.load_drafts()

    console = Console(highlight=False)
    with console.status("Measuring and compiling"):
        settings = setup.options(target, drafts)
        settings["seed"] = inputs.seeds_for(setup.seed, 1)
        chosen = settings.pop("drafter")
        plain, fast = sides = [
            _Side(title, next(jobs.plan(target, [tokens], drafter=drafter, **settings)))
            for title, drafter in (("Plain", None), ("Speculative", chosen))
        ]
        for side in sides:
            side.job.start()
            side.job.advance(0)
    console.print(Text(for_terminal(f"Method {setup.method}: {describe(chosen)}"), "dim"))
    console.print(Text.assemble(("Prompt: ", "bold"), for_terminal(prompt)))

    with Live(console=console, auto_refresh=False) as live:
        while running := [side for side in sides if not side.job.finished]:
            min(running, key=lambda side: side.seconds).play_round()
            grid = Table.grid(expand=True)
            grid.add_column(ratio=1)
            grid.add_column(ratio=1)
            grid.add_row(plain.panel(), fast.panel())
            live.update(grid, refresh=True)
    console.print(_verdict(plain, fast))


def _verdict(plain: _Side, fast: _Side) -> Text:
    reference, result = plain.job.results()[0], fast.job.results()[0]
    if reference.tokens == result.tokens:
        sameness = "The tokens are the same."
    elif not result.exact:
        sameness = "The tokens differ: this method is lossy."
    elif not fast.job.decoder.verifier.shares_noise:
        sameness = "The tokens differ: this verifier keeps the distribution, not the sample."
    else:
        sameness = "The tokens differ. Outside the CPU kernels, rounding can flip a near tie."
    return Text.assemble(
        (_GUESSED.capitalize(), _GUESSED),
        f" tokens were drafted: {result.stats.accepted} of {len(result.tokens)}, which made "
        f"{result.stats.tokens_per_round:.2f} tokens a pass of the target.\n",
        (f"Speed-up: {fast.speed / plain.speed:.2f}x", "bold"),
        f" ({fast.speed:.1f} against {plain.speed:.1f} tokens/s). {sameness}",
    )
