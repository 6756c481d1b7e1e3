"""One answer of a benchmark: the record that is stored, and what is read from it."""

import dataclasses
import itertools
import re
from typing import Any

import numpy as np

from specdec.io.audio import as_audio
from specdec.results import Result
from specdec.text import markup

_FIRST_STRETCH = 16
_LONGEST_PROMPT = 2000


@dataclasses.dataclass(frozen=True)
class Answer:
    """What one method wrote for one turn of a prompt.

    Attributes:
        turn: From 1.
        prompt: What the user said last. The middle of a long text is left out.
        spans: The text in runs of tokens that were all drafted, or all the target's own.
        matched: Whether the tokens equal plain decoding's.
    """

    method: str
    id: str
    category: str
    turn: int
    prompt: str
    text: str
    tokens: list[int]
    from_drafter: list[bool]
    spans: list[markup.Span] = dataclasses.field(repr=False)
    matched: bool
    finish_reason: str

    @classmethod
    def read(cls, method: str, turn: int, prompt: str, stored: dict[str, Any]) -> "Answer":
        tokens, flags = stored["token_ids"], [flag == "1" for flag in stored["from_drafter"]]
        bounds = itertools.pairwise([0, *itertools.accumulate(n for _, n in stored["runs"])])
        spans = [
            markup.Span(text, tokens[start:end], flags[start:end])
            for (text, _), (start, end) in zip(stored["runs"], bounds, strict=True)
        ]
        same = {key: stored[key] for key in ("id", "category", "text", "finish_reason")}
        same |= {"tokens": tokens, "from_drafter": flags, "matched": bool(stored["matched"])}
        return cls(method=method, turn=turn, prompt=prompt, spans=spans, **same)


def record(result: Result, plain: Result) -> dict[str, Any]:
    """Its numbers, and its lists by depth, add up over answers."""
    stats = result.stats
    runs = (list(run) for _, run in itertools.groupby(result._spans(), markup.kind_of))
    return {
        "answers": 1,
        "matched": int(result.tokens == plain.tokens),
        "prompt_tokens": len(result.prompt_tokens),
        "tokens": len(result.tokens),
        "rounds": stats.rounds,
        "drafted": stats.drafted,
        "offered_by_depth": stats.offered_by_depth,
        "accepted_by_depth": stats.accepted_by_depth,
        "finish_reason": result.finish_reason,
        "text": result.text,
        "token_ids": result.tokens,
        "from_drafter": "".join("01"[flag] for flag in stats.from_drafter),
        "runs": [["".join(x.text for x in run), sum(len(x.tokens) for x in run)] for run in runs],
    }


def by_position(from_drafter: str) -> dict[str, list[int]]:
    """The tokens and rounds of each stretch of an answer. A round counts where it starts."""
    rounds = list(re.finditer("1*0|1+", from_drafter))
    places = np.array([(x.start() // _FIRST_STRETCH).bit_length() for x in rounds], int)
    tokens = np.bincount(places, [len(x[0]) for x in rounds]).astype(int)
    return {"tokens_by_place": tokens.tolist(), "rounds_by_place": np.bincount(places).tolist()}


def stretch(place: int) -> tuple[int, int]:
    """The first and last position of one of those stretches, from 1. They double in length."""
    last = _FIRST_STRETCH << place
    return last // 2 + 1 if place else 1, last


def asked(prompt: Any) -> str:
    if audio := as_audio(prompt):
        return str(audio.data) if audio.is_file else "(audio)"
    if not isinstance(prompt, str) and isinstance(prompt[0], dict):
        prompt = next((x for x in prompt[::-1] if x["role"] == "user"), prompt[-1]).get("content")
    text, half = str(prompt), _LONGEST_PROMPT // 2
    return text if len(text) <= _LONGEST_PROMPT else f"{text[:half]} […] {text[-half:]}"
