"""What `generate`, `stream` and `score` return."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from specdec.contracts import TextCodec
from specdec.decoding.statistics import Stats
from specdec.text import markup
from specdec.text.detokenizer import Detokenizer
from specdec.text.replies import Reply

RESULT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Result:
    """One answer. A notebook shows its tokens coloured by where they came from.

    Attributes:
        text: Without the EOS or the stop string. Empty if the model has no tokenizer. Ids that
            the tokenizer lacks give no text, and by default neither do special tokens.
        tokens: The new ids, up to and including the EOS or the one that completes a stop string.
        prompt_tokens: The prompt's ids, chat template included.
        logprobs: The target's log-probability of each token, before any logits processor.
        finish_reason: "context" means that the model's context filled up before the limit.
        seed: Gives this answer again, alone or in any batch.
        exact: False if a lossy model or verifier changed the output's distribution.
        stats: The acceptance length, the acceptance rate and the counts behind them.
        top_logprobs: If asked for, the likeliest `(id, logprob)` pairs at each token's position,
            before any logits processor.
        sampled_logprobs: Each token's log-probability under the distribution that it was drawn
            from, after the processors, the temperature and the filters. A greedy token has 0.
            None with a lossy verifier, whose distribution is not known.
    """

    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    logprobs: list[float]
    finish_reason: Literal["eos", "stop", "length", "context"]
    seed: int
    exact: bool
    stats: Stats
    top_logprobs: list[list[tuple[int, float]]] | None = dataclasses.field(
        default=None, kw_only=True
    )
    sampled_logprobs: list[float] | None = dataclasses.field(default=None, kw_only=True)
    _reply: Reply | None = dataclasses.field(default=None, kw_only=True, repr=False, compare=False)
    # Only for display. It is no field, so that it is not compared, copied or stored.
    _tokenizer: dataclasses.InitVar[TextCodec | None] = None

    def __post_init__(self, _tokenizer: TextCodec | None) -> None:
        object.__setattr__(self, "_tokenizer", _tokenizer)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def reply(self) -> Reply:
        """The answer as a message: in a chat, its reasoning and tool calls apart from its words."""
        return self._reply or Reply(self.text)

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with the version of this layout."""
        fields = {name: value for name, value in self.__getstate__().items() if value is not None}
        if fields.pop("_reply", None):
            fields["reply"] = self.reply.to_dict()
        return {"version": RESULT_VERSION, **fields, "stats": self.stats.to_dict()}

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
        ends = self._character_ends(skip_special_tokens=True)
        if not "".join(ends.values()).startswith(self.text):
            ends = self._character_ends(skip_special_tokens=False)
        spans, first, shown = [], 0, 0
        for end, added in ends.items():
            text = self.text[shown : None if end == len(tokens) else shown + len(added)]
            spans.append(markup.Span(text, tokens[first:end], accepted[first:end]))
            first, shown = end, shown + len(text)
        return spans

    def _character_ends(self, *, skip_special_tokens: bool) -> dict[int, str]:
        """The counts of tokens at which a character ends, each with the text since the last."""
        detokenizer = Detokenizer(self._codec, self.prompt_tokens, skip_special_tokens)
        ends, text = {}, ""
        for count, token in enumerate(self.tokens, 1):
            text += detokenizer.add(token)
            if not (rest := detokenizer.unfinished()) or count == len(self.tokens):
                ends[count], text = text + rest, ""
        return ends


@dataclasses.dataclass(frozen=True)
class Piece:
    """One token of a stream.

    Attributes:
        text: What is newly certain. It waits while a character or a stop string may be unfinished.
        token: None only in an answer without tokens.
        from_drafter: Whether the token was an accepted draft token, and not a bonus token.
        result: The whole answer, on the last piece.
        logprob: The target's log-probability of the token, before any logits processor.
        top_logprobs: If asked for, the likeliest `(id, logprob)` pairs at its position.
    """

    text: str
    token: int | None
    from_drafter: bool
    result: Result | None = None
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None
    _reply: Reply | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def reply(self) -> Reply:
        """What it adds to `Result.reply`."""
        return self._reply or Reply(self.text)


@dataclasses.dataclass(frozen=True)
class Score:
    """What a model makes of a given continuation.

    Attributes:
        tokens: The continuation's ids.
        prompt_tokens: The prompt's ids, chat template included.
        logprobs: The log-probability of each token.
        is_greedy: Whether greedy decoding gives these very tokens.
        top_logprobs: If asked for, the likeliest `(id, logprob)` pairs at each token's position.
        sampled_logprobs: Given `sampling` or `processors`, the log-probabilities with which those
            draw each token. One that they never draw has `-inf`.
    """

    tokens: list[int]
    prompt_tokens: list[int]
    logprobs: list[float]
    is_greedy: bool
    top_logprobs: list[list[tuple[int, float]]] | None = None
    sampled_logprobs: list[float] | None = None

    @property
    def total(self) -> float:
        """The log-probability of the whole continuation."""
        return sum(self.logprobs)


def spelled(tokenizer: TextCodec | None, before: Sequence[int], token: int) -> str:
    """The text that one token adds. Its id stands for no text, or for part of a character."""
    if tokenizer is None:
        return str(token)
    detokenizer = Detokenizer(tokenizer, before)
    text = detokenizer.add(token)
    return text if text and not detokenizer.unfinished() else text + markup.by_id([token])
