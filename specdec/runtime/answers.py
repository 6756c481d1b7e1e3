"""Reads one row of the loop's output as pieces of text, and at last as a result."""

from typing import Any, cast

import jax
import numpy as np

from specdec.decoding import top_logprobs
from specdec.decoding.loop import Decoded, Decoder
from specdec.decoding.statistics import Stats
from specdec.decoding.stopping import Finish
from specdec.errors import SpecdecError
from specdec.results import Piece, Result
from specdec.runtime.requests import Query
from specdec.text.transcript import Transcript


class Answer:
    """What the host knows of one query's answer."""

    def __init__(self, decoder: Decoder, query: Query) -> None:
        self.query, self._decoder = query, decoder
        self.length, self.finish = 0, Finish.RUNNING
        self.error: BaseException | None = None
        self.has_started = False
        self.reused_tokens = 0
        self.may_reuse = query.budget > 0
        self._transcript: Transcript | None = None
        # After a slice, only lengths and reasons are fetched. The rest waits until it is asked for.
        self._decoded: Any = None
        self._row = self._given = 0
        self._top: list[list[tuple[int, float]]] = []

    @property
    def has_ended(self) -> bool:
        return self.finish != Finish.RUNNING or self.error is not None

    def update(self, decoded: Decoded, row: int, length: int, finish: int) -> None:
        """Takes in a slice's output, and ends the answer at a stop string or a NaN."""
        self._decoded, self._row = decoded, row
        if self.query.top_logprobs and (top := decoded.top_logprobs):
            # The batch forgets these whenever it admits another answer.
            ids, logprobs = (
                np.asarray(x)[row, self.length : length] for x in (top.ids, top.logprobs)
            )
            self._top[self.length :] = top_logprobs.listed(ids, logprobs, self.query.top_logprobs)
        self.length, self.finish = int(length), Finish(finish)
        if self.query.stops and (transcript := self._read()).stopped:
            self.length, self.finish = len(transcript.pieces), Finish.STOP
        elif self.finish == Finish.NOT_FINITE:
            self.error = SpecdecError(
                f"{self._decoder.target.info.name} gave NaN or infinite logits at new token "
                f"{self.length}. Check its weights, or load it with dtype='float32'."
            )

    def go_on(self) -> bool:
        """After its row has ended: takes up the next part of its prompt, if there is one."""
        return False

    def tokens(self, first: int = 0) -> list[int]:
        return self._own(self._decoded.tokens, first).tolist()

    def new_pieces(self) -> list[Piece]:
        """The tokens since the last call. Once the answer has ended, the last has the result."""
        if self.error is not None or self._decoded is None:
            return []
        first, self._given = self._given, self.length
        tokens, texts = self.tokens(first), self._read().pieces
        accepted = Stats.from_log(self._own(self._decoded.log, first), {}).from_drafter
        logprobs = self._own(self._decoded.logprobs, first).tolist()
        tops = self._top[first : self.length]

        def piece(index: int, text: str, result: Result | None = None) -> Piece:
            top = tops[index] if tops else None
            return Piece(text, tokens[index], accepted[index], result, logprobs[index], top)

        pieces = [piece(i, texts[first + i]) for i in range(len(tokens) - self.has_ended)]
        if self.has_ended:
            result = self.result()
            text = "".join(texts[first + len(pieces) :]) + self._read().rest()
            pieces.append(piece(-1, text, result) if tokens else Piece(text, None, False, result))
        return pieces

    def result(self) -> Result:
        """The answer as far as it has come."""
        decoder, transcript, row = self._decoder, self._read(), self._row
        # A copy, since a view would keep the whole batch's report alive.
        report = {
            name: values[row].item() if values.ndim == 1 else values[row].copy()
            for name, values in jax.device_get(self._decoded.drafter).items()
        }
        return Result(
            text="".join(transcript.pieces) + (transcript.rest() if self.has_ended else ""),
            tokens=self.tokens(),
            prompt_tokens=self.query.prompt,
            logprobs=self._own(self._decoded.logprobs).tolist(),
            finish_reason=cast(Any, self.finish.name.lower()),
            seed=self.query.seed,
            exact=decoder.target.exact and decoder.verifier.exact,
            stats=Stats.from_log(self._own(self._decoded.log), report, self.reused_tokens),
            top_logprobs=self._top[: self.length] if self.query.top_logprobs else None,
            _tokenizer=decoder.target.info.tokenizer,
        )

    def release(self) -> None:
        """Lets go of the batch's arrays, once the result has been taken."""
        self._decoded = self._transcript = None

    def _own(self, values: jax.Array, first: int = 0) -> np.ndarray:
        return np.asarray(values)[self._row, first : self.length]

    def _read(self) -> Transcript:
        """The transcript, after giving it the tokens that it has not seen."""
        if self._transcript is None:
            query, tokenizer = self.query, self._decoder.target.info.tokenizer
            self._transcript = Transcript(
                tokenizer, query.prompt, query.stops, query.skip_special_tokens
            )
        tokens = self.tokens(len(self._transcript.pieces))
        for token in tokens[:-1] if self.finish in (Finish.EOS, Finish.NOT_FINITE) else tokens:
            if self._transcript.stopped:
                break
            self._transcript.add(token)
        return self._transcript
