"""specdec demo [--target=NAME --draft=NAME] [--prompt=TEXT]

Decodes one prompt plainly and speculatively, side by side. The two take turns on the machine, and
each is timed only during its own turns, after the prompt has been read. On the CPU kernels, the
default target has int16 weights unless --quantize or --dtype is given.
"""

from collections.abc import Iterator
from typing import Any

from absl import flags
from rich.console import Console
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from specdec import drafters, ops
from specdec.analysis.bench.runs import draft_names
from specdec.cli import options
from specdec.contracts import Drafter
from specdec.display.side_by_side import Race, Side
from specdec.drafters.memory.drafter import Repeats
from specdec.errors import SpecdecError
from specdec.io.escaping import for_terminal
from specdec.methods.registry import find_method
from specdec.methods.setups import Setup

_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Explain in simple terms how a refrigerator keeps food cold."
_DRAFTED = "green"
_SOURCES: dict[type, str] = {
    drafters.Lookup: "repeats in the text",
    drafters.Memory: "a memory of the target's predictions",
    Repeats: "earlier answers",
    drafters.Recycling: "the target's earlier predictions",
    drafters.Corpus: "a corpus",
    drafters.Jacobi: "the target's own guesses",
    drafters.Lookahead: "the target's own guesses",
}


def define(values: flags.FlagValues) -> None:
    options.define_setup(values, without=("batch_size",), target=_TARGET, max_new_tokens=160)
    options.define(values, "text", "prompt", "The text to answer.", _PROMPT)


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    fields: dict[str, Any] = options.setup_fields(values) | {"batch_size": 1}
    takes_draft = 1 in find_method(str(fields["method"])).drafts
    if fields["target"] == _TARGET and fields["draft"] is None and takes_draft:
        fields["draft"] = [_DRAFT]
    is_default = fields["target"] == _TARGET and not (fields["quantize"] or fields["dtype"])
    if is_default and ops.native_available():
        fields["quantize"] = "int16"
    setup, prompt = Setup(**fields), str(values["prompt"].value)
    if setup.max_new_tokens == 0:
        raise SpecdecError("The demo needs max_new_tokens of at least 1.")
    options.note(f"Loading {' and '.join([setup.target, *setup.draft])}")
    target = setup.load_target()
    tokens, drafts = setup.encode(target, prompt), setup.load_drafts(target=target)

    console = Console(highlight=False)
    with console.status("Measuring and compiling"):
        settings = setup.options(target, drafts)
        settings.pop("chat_options", None)  # The prompt is token ids by now.
        race = Race(target, tokens, **settings)
    console.print(Text(for_terminal(f"Method {setup.method} {_in_words(settings)}"), "dim"))
    if setup.quantize not in (None, "none"):
        console.print(Text(f"On both sides, the target has {setup.quantize} weights.", "dim"))
    console.print(Text.assemble(("Prompt: ", "bold"), for_terminal(prompt)))

    with Live(console=console, auto_refresh=False) as live:
        for _ in race.turns():
            grid = Table.grid(expand=True)
            grid.add_column(ratio=1)
            grid.add_column(ratio=1)
            grid.add_row(*map(_panel, race.sides))
            live.update(grid, refresh=True)
    if not console.is_terminal:  # Only there does `Live` end its last line.
        console.line()
    speedup, remarks = race.verdict()
    key = (_DRAFTED.capitalize(), _DRAFTED), " tokens were drafted.\n"
    console.print(Text.assemble(*key, (speedup, "bold"), remarks))


def _in_words(settings: dict[str, Any]) -> str:
    """What the method does, as the rest of a sentence."""
    drafter = settings["drafter"]
    lossy = " It is LOSSY: the target leaves out some of its work." * ("target" in settings)
    if not drafter.slots:
        return f"drafts nothing.{lossy}"
    known = dict.fromkeys([*draft_names(drafter), *_sources(drafter)])
    *others, last = known or [type(drafter).__name__]
    sources = f"{', '.join(others)} and {last}" if others else last
    return (
        f"drafts a {'tree' if drafter.branches else 'chain'} of up to {drafter.slots} tokens from "
        f"{sources}. The target checks it in one pass.{lossy}"
    )


def _sources(part: Any) -> Iterator[str]:
    if type(part) in _SOURCES:
        yield _SOURCES[type(part)]
    elif isinstance(part, Drafter | list | tuple):
        for member in vars(part).values() if isinstance(part, Drafter) else part:
            yield from _sources(member)


def _panel(side: Side) -> Panel:
    text = Text()
    for span in side.spans:
        text.append(for_terminal(span.text), _DRAFTED if all(span.accepted) else None)
    return Panel(text, title=side.title, subtitle=side.figures)
