"""OpenAI's response objects, whole and as the chunks of a stream."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from specdec.serving.choices import Delta, Token
from specdec.serving.parameters import Parameters
from specdec.serving.service import Service
from specdec.serving.tally import Tally
from specdec.text.replies import Reply

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and OpenAI writes this.


class Format:
    """The response to one request."""

    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, parameters: Parameters, service: Service) -> None:
        self._parameters, self._spell = parameters, service.spell
        self._head = {
            "id": f"{self.PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": service.name,
            "system_fingerprint": "specdec-exact" if service.exact else "specdec-lossy",
        }

    def whole(self, choices: Sequence[Delta]) -> Json:
        listed = [self._choice(choice, self._content(choice)) for choice in choices]
        return self._head | {"object": self.WHOLE, "choices": listed}

    def ending(self, tally: Tally) -> Json:
        return {"usage": tally.usage()} | tally.extras()

    def chunks(self, delta: Delta, tally: Tally) -> Iterator[Json]:
        """The events of a stream for one delta, which `tally` has counted."""
        if not (delta.text or delta.tokens or delta.result or delta.reply != Reply()):
            return
        wanted, head = self._parameters.stream_options, self._head | {"object": self.CHUNK}
        chunk = head | {"choices": [self._choice(delta, self._new_content(delta))]}
        if wanted.include_usage:
            chunk["usage"] = tally.counts() if wanted.continuous_usage_stats else None
        elif tally.is_complete:
            chunk |= tally.extras()
        yield chunk
        if wanted.include_usage and tally.is_complete:
            yield head | {"choices": []} | self.ending(tally)

    def _choice(self, delta: Delta, content: Json) -> Json:
        logprobs = None if self._parameters.top_count is None else self._logprobs(delta.tokens)
        ending = {"logprobs": logprobs, "finish_reason": delta.finish_reason}
        return {"index": delta.index} | content | ending

    def _name(self, token: int) -> str:
        """Part of a character is written as bytes, so that different parts have different names."""
        spelling = self._spell(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _content(self, choice: Delta) -> Json:
        raise NotImplementedError

    def _new_content(self, delta: Delta) -> Json:
        return self._content(delta)

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        raise NotImplementedError


class CompletionFormat(Format):
    PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def _content(self, choice: Delta) -> Json:
        return {"text": choice.text}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "text_offset": [token.offset for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
        }

    def _top(self, token: Token) -> Json | None:
        """Always holds the token itself. Of two tokens with one name, the likelier stays."""
        if token.logprob is None:
            return None
        top: Json = {}
        for other, logprob in (*token.top, (token.id, token.logprob)):
            top.setdefault(self._name(other), _finite(logprob))
        return top


class ChatFormat(Format):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, parameters: Parameters, service: Service) -> None:
        super().__init__(parameters, service)
        self._calls_sent: dict[int, Iterator[int]] = {}
        """A counter for each choice that has begun."""

    def _content(self, choice: Delta) -> Json:
        return {"message": choice.reply.to_dict() | {"refusal": None}}

    def _new_content(self, delta: Delta) -> Json:
        new: Json = delta.reply.to_dict() | {"content": delta.reply.content}
        if delta.index in self._calls_sent:
            del new["role"]
        numbers = self._calls_sent.setdefault(delta.index, itertools.count())
        for call in new.get("tool_calls", ()):
            call["index"] = next(numbers)
        return {"delta": new}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*other) for other in token.top]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float | None) -> Json:
        spelling = list(self._spell(token)) or None
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": spelling}


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST_LOGPROB)
