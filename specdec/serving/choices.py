"""A choice as it grows: its text, and its tokens with their log-probabilities."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from specdec.results import Piece, Result
from specdec.text.detokenizer import Detokenizer
from specdec.text.replies import Reply
from specdec.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Token:
    """Only a prompt's first token has no `logprob`. `offset` counts characters of the choice."""

    id: int
    offset: int
    logprob: float | None
    top: Sequence[tuple[int, float]]


@dataclasses.dataclass(frozen=True)
class Delta:
    """What has been added to the choice `index`. Its last delta has the result."""

    index: int
    text: str
    tokens: list[Token]
    result: Result | None = None
    reply: Reply = dataclasses.field(default_factory=Reply)

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"] | None:
        if self.result is None:
            return None
        if not has_stopped(self.result):
            return "length"
        return "tool_calls" if self.result.reply.tool_calls else "stop"


def has_stopped(result: Result) -> bool:
    return result.finish_reason in ("eos", "stop")


def joined(deltas: Sequence[Delta]) -> list[Delta]:
    """The whole choices, in the order of their indexes."""
    parts: dict[int, list[Delta]] = {}
    for delta in deltas:
        parts.setdefault(delta.index, []).append(delta)
    return [
        Delta(
            i,
            "".join(d.text for d in own),
            [t for d in own for t in d.tokens],
            own[-1].result,
            Reply.joined([d.reply for d in own]),
        )
        for i, own in sorted(parts.items())
    ]


class Choice:
    """Turns the pieces of one answer into deltas. The answer starts at character `offset`."""

    def __init__(self, index: int, detokenizer: Detokenizer | None, offset: int) -> None:
        """Without a detokenizer, the deltas have only text."""
        self._index, self._detokenizer, self._offset = index, detokenizer, offset

    def add(self, pieces: Sequence[Piece]) -> Delta:
        tokens = []
        for piece in pieces:
            if self._detokenizer is not None and piece.token is not None:
                top = piece.top_logprobs or ()
                tokens.append(Token(piece.token, self._offset, piece.logprob, top))
                # A piece's own text comes late while it may be the start of a stop string.
                self._offset += len(self._detokenizer.add(piece.token))
        text, reply = "".join(p.text for p in pieces), Reply.joined([p.reply for p in pieces])
        return Delta(self._index, text, tokens, pieces[-1].result, reply)


def offsets_in(text: str, tokenizer: Tokenizer, tokens: Sequence[int]) -> list[int]:
    """Where each token of a prompt starts in its text, which need not spell the BOS."""
    detokenizer, offsets, offset = Detokenizer(tokenizer, [], skip_special_tokens=False), [], 0
    for token in tokens:
        offsets.append(offset)
        spelled = detokenizer.add(token)
        if not text.startswith(spelled, offset):  # The tokenizer added the token, or a space.
            is_added = token in tokenizer.added_ids
            spelled = "" if is_added else spelled.removeprefix(" ")
        offset = min(offset + len(spelled), len(text))
    return offsets
