"""What `generate` and `stream` return, and how tokens become its text."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal

from specdec.contracts import TextCodec
from specdec.decoding.statistics import Stats

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8
RESULT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Result:
    """One answer.

    Attributes:
        text: Without the EOS or the stop string. Empty if the model has no tokenizer. Special
            tokens, and ids that the tokenizer lacks, give no text but stay in `tokens`.
        tokens: The new ids, up to and including the EOS or the one that completes a stop string.
        prompt_tokens: The prompt's ids, chat template included.
        logprobs: The target's for each token, before penalty, temperature and filters.
        finish_reason: "context" means that the model's context filled up before the limit.
        seed: Gives this answer again, alone or in any batch.
        exact: False if a lossy model or verifier changed the output's distribution.
        stats: How speculation went.
    """

    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    logprobs: list[float]
    finish_reason: Literal["eos", "stop", "length", "context"]
    seed: int
    exact: bool
    stats: Stats

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with the version of this layout."""
        return {"version": RESULT_VERSION, **vars(self), "stats": self.stats.to_dict()}


@dataclasses.dataclass(frozen=True)
class Piece:
    """One token of a stream.

    Attributes:
        text: What is newly certain. It waits while a character or a stop string may be unfinished.
        token: None only in an answer without tokens.
        from_drafter: Whether the token was an accepted guess.
        result: The whole answer, on the last piece.
    """

    text: str
    token: int | None
    from_drafter: bool
    result: Result | None = None


class Transcript:
    """The text of an answer, and where its stop strings end it."""

    def __init__(
        self, tokenizer: TextCodec | None, prompt: Sequence[int], stops: tuple[str, ...]
    ) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # Decoding after the prompt's end keeps the space that some tokenizers drop at a start.
        size = _CONTEXT_TOKENS
        longest = min(len(prompt), _CONTEXT_TOKENS**2)
        while size < longest and self._decode(prompt[-size:])[:1] in ("", _BROKEN):
            size += 1
        self._context = list(prompt[-size:])
        self._before = self._decode(self._context)
        self._searched = 0

    def text(self, tokens: Sequence[int]) -> str:
        """The text up to the first stop string."""
        text = self._whole(tokens)
        return text[: min((text.index(stop) for stop in self._stops if stop in text), default=None)]

    def certain(self, tokens: Sequence[int]) -> str:
        """The part of the text that no later token can change."""
        text = self._whole(tokens).rstrip(_BROKEN)
        begun = [n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n])]
        return text[: len(text) - max(begun, default=0)]

    def stop_length(self, tokens: Sequence[int]) -> int | None:
        """The fewest tokens that contain a stop string, if any do. `tokens` may only grow."""
        # Every prefix is tried, since a later, unfinished character can hide an earlier one.
        lengths = range(self._searched + 1, len(tokens) + 1) if self._stops else ()
        self._searched = len(tokens)
        return next((n for n in lengths if self._has_stop(tokens[:n])), None)

    def _has_stop(self, tokens: Sequence[int]) -> bool:
        text = self._whole(tokens)
        return any(stop in text for stop in self._stops)

    def _whole(self, tokens: Sequence[int]) -> str:
        text = self._decode([*self._context, *tokens])
        return text[len(os.path.commonprefix([text, self._before])) :]  # noqa: RUF071

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens) if self._tokenizer else ""
