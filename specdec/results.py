"""What `generate` and `stream` return, and how tokens become its text."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal

from specdec.contracts import TextCodec
from specdec.decoding.statistics import Stats
from specdec.io import markup

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8
RESULT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Result:
    """One answer. A notebook shows its tokens coloured by where they came from.

    Attributes:
        text: Without the EOS or the stop string. Empty if the model has no tokenizer. Special
            tokens, and ids that the tokenizer lacks, give no text but stay in `tokens`.
        tokens: The new ids, up to and including the EOS or the one that completes a stop string.
        prompt_tokens: The prompt's ids, chat template included.
        logprobs: The target's log-probability of each token, before any logits processor.
        finish_reason: "context" means that the model's context filled up before the limit.
        seed: Gives this answer again, alone or in any batch.
        exact: False if a lossy model or verifier changed the output's distribution.
        stats: The acceptance length, the acceptance rate and the counts behind them.
    """

    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    logprobs: list[float]
    finish_reason: Literal["eos", "stop", "length", "context"]
    seed: int
    exact: bool
    stats: Stats
    # Only for display. It is no field, so that it is not compared, copied or stored.
    _tokenizer: dataclasses.InitVar[TextCodec | None] = None

    def __post_init__(self, _tokenizer: TextCodec | None) -> None:
        object.__setattr__(self, "_tokenizer", _tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with the version of this layout."""
        return {"version": RESULT_VERSION, **self.__getstate__(), "stats": self.stats.to_dict()}

    @property
    def _codec(self) -> TextCodec | None:
        return vars(self).get("_tokenizer")

    def _repr_html_(self) -> str:
        spans, stats = self._spans(), self.stats
        figures = f"{len(self.tokens)} tokens in {stats.rounds} rounds"
        if stats.rounds:
            figures += f", {stats.tokens_per_round:.2f} a round"
        figures += f". Finish: {self.finish_reason}. Seed: {self.seed}."
        # An unpickled result has its text, but no tokenizer to divide it with.
        whole = self.text if self._codec is None else ""
        return markup.page(
            *([markup.element("div", whole, style="white-space:pre-wrap;")] if whole else []),
            markup.passage(spans),
            markup.legend(*map(markup.kind_of, spans)),
            markup.note(figures if self.exact else f"LOSSY. {figures}"),
        )._repr_html_()

    def _spans(self) -> list[markup.Span]:
        """Divides `text` among the tokens. Without a tokenizer, their ids are their text."""
        tokens, accepted = self.tokens, self.stats.from_drafter
        if self._codec is None:
            pairs = zip(tokens, accepted, strict=True)
            return [markup.Span(f" {token} ", [token], [flag]) for token, flag in pairs]
        spans, before, first, shown = [], list(self.prompt_tokens), 0, 0
        for end in range(1, len(tokens) + 1):
            own, is_last = tokens[first:end], end == len(tokens)
            added = Transcript(self._codec, before, ()).text(own)
            if is_last or not added.endswith(_BROKEN):
                text = self.text[shown : None if is_last else shown + len(added)]
                spans.append(markup.Span(text, own, accepted[first:end]))
                first, shown = end, shown + len(text)
                before += own
        return spans


@dataclasses.dataclass(frozen=True)
class Piece:
    """One token of a stream.

    Attributes:
        text: What is newly certain. It waits while a character or a stop string may be unfinished.
        token: None only in an answer without tokens.
        from_drafter: Whether the token was an accepted draft token, and not a bonus token.
        result: The whole answer, on the last piece.
    """

    text: str
    token: int | None
    from_drafter: bool
    result: Result | None = None


def spelled(tokenizer: TextCodec | None, before: Sequence[int], token: int) -> str:
    """The text that one token adds. Its id stands for no text, or for part of a character."""
    if tokenizer is None:
        return str(token)
    text = Transcript(tokenizer, before, ()).text([token])
    whole = text.rstrip(_BROKEN)
    return text if text and text == whole else whole + markup.by_id([token])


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
