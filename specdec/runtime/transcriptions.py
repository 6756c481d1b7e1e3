"""The answer to a recording, whose windows are decoded one after another."""

import dataclasses
import itertools
from typing import Any

from specdec.decoding.loop import Decoder
from specdec.decoding.statistics import Stats
from specdec.decoding.stopping import Finish
from specdec.prompting import inputs, sources
from specdec.results import Piece, Result
from specdec.runtime.request import Request
from specdec.runtime.sequence import Sequence

_BY_TOKEN = ("tokens", "logprobs", "sampled_logprobs", "top_logprobs")


def sequence_for(decoder: Decoder, request: Request, limit: int) -> Sequence:
    kind = Transcription if sources.windows_of(request.prompt) else Sequence
    return kind(decoder, request, limit)


class Transcription(Sequence):
    """`request` is the current window's. Each has the whole budget, so that none is left out."""

    def __init__(self, decoder: Decoder, request: Request, limit: int) -> None:
        first, *self._later = sources.windows_of(request.prompt)
        super().__init__(decoder, dataclasses.replace(request, prompt=first), limit)
        self._seed = request.seed
        self._earlier: list[Result] = []
        self._unread: list[Piece] = []

    def go_on(self) -> bool:
        if not self._later or self.error is not None or self.finish == Finish.STOP:
            return False
        pieces = (piece for piece in super().new_pieces() if piece.token is not None)
        self._unread += [dataclasses.replace(piece, result=None) for piece in pieces]
        self._earlier.append(last := self._of_window())
        window = self._later.pop(0)
        # The language of the first speech holds for the rest, which may be too short to tell.
        window[:] = last.prompt_tokens if _has_speech(last) else self.request.prompt
        (seed,) = inputs.seeds_for(self._seed, 1, len(self._earlier))
        request = dataclasses.replace(self.request, prompt=window, seed=seed)
        super().__init__(self.decoder, request, self.limit)
        return True

    def new_pieces(self) -> list[Piece]:
        earlier, self._unread = self._unread, []
        return earlier + super().new_pieces()

    def result(self) -> Result:
        parts = [*self._earlier, self._of_window()]
        first = next(filter(_has_speech, parts), parts[0])
        lists: dict[str, Any] = {
            name: list(itertools.chain.from_iterable(getattr(part, name) for part in parts))
            for name in _BY_TOKEN
            if getattr(first, name) is not None
        }
        # A window that was cut short has lost words, even if the last one has not.
        reasons = (part.finish_reason for part in reversed(parts) if part.finish_reason != "eos")
        stats = Stats.pooled([part.stats for part in parts])
        return dataclasses.replace(
            first,
            **lists,
            text="".join(part.text for part in parts),
            finish_reason=next(reasons, "eos"),
            seed=self._seed,
            stats=dataclasses.replace(stats, drafter=first.stats.drafter),
        )

    def _of_window(self) -> Result:
        """Its prompt is plain ids, which keep no audio alive, with the language filled in."""
        result = super().result()
        start, *rest = result.prompt_tokens
        if rest[:1] == [start]:
            rest[0] = result.stats.drafter["detected_language"]
        return dataclasses.replace(result, prompt_tokens=[start, *rest])


def _has_speech(window: Result) -> bool:
    return len(window.tokens) > 1
