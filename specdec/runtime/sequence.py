"""One request's state on the host, and its answer as pieces of text and as a result."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, cast

import numpy as np

from specdec.decoding import top_logprobs
from specdec.decoding.loop import Decoder
from specdec.decoding.state import Decoded
from specdec.decoding.statistics import Stats
from specdec.decoding.stopping import Finish
from specdec.errors import SpecdecError
from specdec.processors.matching import Matcher
from specdec.prompting import sources
from specdec.results import Piece, Result
from specdec.runtime.prediction import Prediction
from specdec.runtime.request import Request
from specdec.text.transcript import Transcript


class Sequence:
    """All that is needed to go on with a request, even after the device has forgotten it."""

    scope_number = 0
    """Its entry in `Context.scopes`. The scheduler gives it, and it outlasts a fresh start."""

    def __init__(self, decoder: Decoder, request: Request, limit: int) -> None:
        """`limit` is the most tokens of prompt and answer together."""
        self.request, self.limit, self.decoder = request, limit, decoder
        self.tokens: list[int] = []
        """What the device has written, which may run past a stop string."""
        self.length, self.rounds, self.finish = 0, 0, Finish.RUNNING
        self.error: BaseException | None = None
        self.report: Mapping[str, Any] = {}
        self.reused_tokens, self.may_reuse = 0, request.budget > 0
        self.shard, self.pages = 0, list[int]()
        """Which pool holds its text, and where."""
        self.key = self._key()
        """Texts share prefixes if this is equal."""
        self.prediction = Prediction(request.prediction) if request.prediction else None
        self._logprobs: list[float] = []
        self._sampled_logprobs: list[float] = []
        self._log: list[list[int]] = []
        self._top: list[list[tuple[int, float]]] = []
        self._transcript: Transcript | None = None
        self._given = 0

    @functools.cached_property
    def matcher(self) -> Matcher | None:
        return Matcher(self.request.constraint) if self.request.constraint else None

    @property
    def text(self) -> list[int]:
        return sources.continued(self.request.prompt, self.tokens)

    @property
    def text_length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def budget(self) -> int:
        return min(self.request.budget, self.limit - len(self.request.prompt))

    @property
    def size(self) -> int:
        """The longest that its text can get."""
        return min(self.request.size, self.limit)

    @property
    def has_ended(self) -> bool:
        return self.finish != Finish.RUNNING or self.error is not None

    def update(self, decoded: Decoded, row: int) -> None:
        """Takes in a slice's output, and ends the answer at a stop string or a NaN."""
        new, finish = np.s_[row, : int(decoded.lengths[row])], Finish(int(decoded.finish[row]))
        self.tokens += decoded.tokens[new].tolist()
        self._logprobs += decoded.logprobs[new].tolist()
        self._sampled_logprobs += decoded.sampled_logprobs[new].tolist()
        self._log += decoded.log[new].tolist()
        if (count := self.request.top_logprobs) and (top := decoded.top_logprobs):
            self._top += top_logprobs.listed(top.ids[new], top.logprobs[new], count)
        self.length, self.rounds = len(self.tokens), self.rounds + int(decoded.rounds[row])
        # `budget` stops at the limit. So a row that is full has only outgrown its cache.
        if finish == Finish.LENGTH and self.budget < self.request.budget:
            self.finish = Finish.CONTEXT
        elif finish != Finish.CONTEXT:
            self.finish = finish
        try:
            if self.request.stops and (transcript := self._read()).stopped:
                self.length, self.finish = len(transcript.pieces), Finish.STOP
        except Exception as error:  # A tokenizer may fail on this answer's tokens alone.
            self.error = error
        if self.finish == Finish.NOT_FINITE:
            self.error = SpecdecError(
                f"{self.decoder.target.info.name} gave NaN or infinite logits at new token "
                f"{self.length}. Check its weights, or load it with dtype='float32'."
            )
        elif self.matcher and (lost := self.matcher.error(self.tokens)):
            self.error = lost
        if self.has_ended:  # It may hold megabytes, and `generate` keeps sequences in order.
            vars(self).pop("matcher", None)

    def go_on(self) -> bool:
        """After its row has ended: whether it needs another."""
        # The NaN may be another prompt's: XLA spreads one to the earlier tokens of its chunk.
        if self.finish == Finish.NOT_FINITE and self.reused_tokens and self.length == 1:
            Sequence.__init__(self, self.decoder, self.request, self.limit)
            self.may_reuse = False
        self.key = self._key()
        return not self.has_ended

    def new_pieces(self) -> list[Piece]:
        """The tokens since the last call. Once the answer has ended, the last has the result."""
        if self.error is not None:
            return []
        first, self._given, texts = self._given, self.length, self._read().pieces

        def piece(i: int, text: str, result: Result | None = None) -> Piece:
            accepted, top = self._log[i][2] > 0, self._top[i] if self._top else None
            reply = self._read().reply(i, None if result else i + 1)
            return Piece(text, self.tokens[i], accepted, result, self._logprobs[i], top, reply)

        pieces = [piece(i, texts[i]) for i in range(first, self.length - self.has_ended)]
        if self.has_ended:
            text, result = (
                "".join(texts[first + len(pieces) :]) + self._read().rest(),
                self.result(),
            )
            is_empty = first == self.length
            pieces.append(
                Piece(text, None, False, result, _reply=self._read().reply(first))
                if is_empty
                else piece(self.length - 1, text, result)
            )
        return pieces

    def result(self) -> Result:
        """The answer as far as it has come."""
        decoder, transcript, length = self.decoder, self._read(), self.length
        log = np.array(self._log[:length], np.int32).reshape(-1, 4)
        return Result(
            text="".join(transcript.pieces) + (transcript.rest() if self.has_ended else ""),
            tokens=self.tokens[:length],
            prompt_tokens=self.request.prompt,
            logprobs=self._logprobs[:length],
            finish_reason=cast(Any, self.finish.name.lower()),
            seed=self.request.seed,
            exact=decoder.target.exact and decoder.verifier.exact,
            stats=Stats.from_log(log, self.report, self.reused_tokens),
            top_logprobs=self._top[:length] if self.request.top_logprobs else None,
            sampled_logprobs=self._sampled_logprobs[:length] if decoder.verifier.exact else None,
            _reply=transcript.reply(0, None if self.has_ended else length),
            _tokenizer=decoder.target.info.tokenizer,
        )

    def _key(self) -> Hashable:
        regime = self.decoder.target.regime(len(self.request.prompt), self.text_length)
        return self.request.scope, regime

    def _read(self) -> Transcript:
        """The transcript, after giving it the tokens that it has not seen."""
        if self._transcript is None:
            request, tokenizer = self.request, self.decoder.target.info.tokenizer
            self._transcript = Transcript(
                tokenizer,
                request.prompt,
                request.stops,
                request.skip_special_tokens,
                request.syntax,
            )
        tokens = self.tokens[len(self._transcript.pieces) : self.length]
        for token in tokens[:-1] if self.finish in (Finish.EOS, Finish.NOT_FINITE) else tokens:
            if self._transcript.stopped:
                break
            self._transcript.add(token)
        return self._transcript
