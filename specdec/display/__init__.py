"""Pictures for notebooks. Results, rounds and the reports of `analysis` display themselves."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from specdec.contracts import Drafter, Model
from specdec.display.side_by_side import Race
from specdec.errors import SpecdecError
from specdec.prompting.inputs import Prompt
from specdec.results import Result, spelled
from specdec.text import markup
from specdec.text.markup import Html, element

__all__ = ["race", "trajectory"]

_FRAME_SECONDS = 0.15


def race(
    target: Model, prompt: Prompt, *, drafter: Drafter, **options: Any
) -> tuple[Result, Result]:
    """Shows plain and speculative decoding side by side, live, and returns their results.

    Takes the options of `generate`. The two take turns on the machine, and each is timed only
    during its own turns, without compilation or the prompt. It needs a notebook.
    """
    frame = None
    with contextlib.suppress(ImportError):
        from IPython.display import display

        frame = display(markup.note("Compiling, and reading the prompt…"), display_id=True)
    if frame is None:
        raise SpecdecError("display.race draws in a notebook. In a terminal, run `specdec demo`.")
    contest, drawn = Race(target, prompt, drafter, **options), -_FRAME_SECONDS
    for _ in contest.turns():
        if time.monotonic() - drawn >= _FRAME_SECONDS:
            frame.update(_standings(contest, prompt))
            drawn = time.monotonic()
    speedup, remarks = contest.verdict()
    frame.update(_standings(contest, prompt, element("span", element("b", speedup), remarks)))
    return contest.plain.result, contest.fast.result


def _standings(contest: Race, prompt: Prompt, *verdict: Html) -> Html:
    panels, kinds = [], {markup.ACCEPTED, markup.OWN}
    for side in contest.sides:
        spans = side.spans
        kinds |= set(map(markup.kind_of, spans))
        title = element("span", element("b", side.title), " ", markup.note(side.figures))
        panels.append(markup.page(title, markup.passage(spans)))
    asked = [element("span", element("b", "Prompt: "), prompt)] if isinstance(prompt, str) else []
    return markup.page(*asked, markup.legend(*kinds), markup.columns(*panels), *verdict)


def trajectory(result: Result) -> Html:
    """Draws each pass of Jacobi decoding as a row, under the answer that the passes arrive at.

    `result` must come from `drafters.Jacobi(record=True)`. A notebook displays the return value.
    """
    if not isinstance(result, Result) or "trajectory" not in result.stats.drafter:
        raise SpecdecError(
            "trajectory takes one Result, from generate with drafter=Jacobi(record=True)."
        )
    places, stats = list(_cells(result)), result.stats
    text, first = result.prompt_tokens + result.tokens, len(result.prompt_tokens)

    def cell(token: int, kind: str, row: int, place: int) -> Html:
        label = spelled(result._codec, text[: first + place], token)
        return markup.box(label, kind, row, place + 1)

    names = ["answer", *(f"pass {number}" for number in range(1, stats.rounds + 1))]
    cells = [
        markup.box(name, "opacity:.8;text-align:right;", row, 0) for row, name in enumerate(names)
    ]
    cells += [cell(token, markup.KNOWN, 0, place) for place, token in enumerate(result.tokens)]
    cells += [cell(*each) for each in places]
    return markup.page(
        markup.grid(cells),
        markup.legend(*{kind for _, kind, _, _ in places}),
        markup.note(f"{len(result.tokens)} tokens in {stats.rounds} passes."),
    )


def _cells(result: Result) -> Iterator[tuple[int, str, int, int]]:
    """Each pass's new tokens and then the rest of its block: token, kind, pass and place."""
    answer, stats, done = result.tokens, result.stats, 0
    for index in range(stats.rounds):
        start, block = int(stats.drafter["starts"][index]), stats.drafter["trajectory"][index]
        is_open = True
        while is_open and done < len(answer):
            is_open = stats.from_drafter[done]
            yield answer[done], markup.ACCEPTED if is_open else markup.OWN, index + 1, done
            done += 1
        for place in range(done, min(start + len(block), len(answer))):
            token = int(block[place - start])
            kind = markup.EARLY if token == answer[place] else markup.DROPPED
            yield token, kind, index + 1, place
