"""Matches stop strings against an answer's text as its tokens arrive."""

from collections.abc import Sequence

from specdec.contracts import TextCodec
from specdec.text.detokenizer import Detokenizer
from specdec.text.replies import Reply
from specdec.text.reply_parser import parser_for
from specdec.text.syntax import Syntax


class Transcript:
    """The text of an answer, token by token, up to its first stop string."""

    def __init__(
        self,
        codec: TextCodec | None,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        skip_special_tokens: bool = True,
        syntax: Syntax | None = None,
    ) -> None:
        self._detokenizer = Detokenizer(codec, prompt, skip_special_tokens)
        self._searches, self._skip = [_Search(stop) for stop in stops], skip_special_tokens
        self.pieces: list[str] = []
        """What each token made certain. Text waits while it could be the start of a stop string."""
        self.stopped = False
        self._waiting, self._length = "", 0
        self._parser = parser_for(syntax) if syntax else None
        self._replies: list[Reply] = []

    def add(self, token: int) -> None:
        text = self._detokenizer.add(token)
        hidden = (
            self._detokenizer.hidden_spelling(token) if self._searches or not self._skip else ""
        )
        if not self._skip:
            text, hidden = text + hidden, ""
        first, self._length = self._length, self._length + len(text)
        for search in self._searches:
            search.read(text, range(first, self._length))
            # A hidden token counts only for a stop string that spells it in full.
            if hidden and hidden in search.stop:
                search.read(hidden, [self._length] * len(hidden))
        found = [search for search in self._searches if search.is_found]
        starts = (search.places[0] for search in found or self._searches if search.places)
        own, text = text, self._waiting + text
        certain = len(text) - (self._length - min(starts, default=self._length))
        self.pieces.append(text[:certain])
        self._waiting, self.stopped = text[certain:], bool(found)
        if self._parser:
            self._parser.note(token, own)
            self._replies.append(self._parser.release(len(self.pieces[-1])))

    def reply(self, first: int, end: int | None = None) -> Reply | None:
        """What these pieces add to the reply, if there is a syntax. No `end` ends the answer."""
        if self._parser is None:
            return None
        if end is None and len(self._replies) == len(self.pieces):
            self._replies.append(self._parser.finish(self.rest()))
        return Reply.joined(self._replies[first:end])

    def rest(self) -> str:
        """What follows the pieces, if the answer ends here."""
        return "" if self.stopped else self._waiting + self._detokenizer.unfinished()


class _Search:
    """Keeps the end of a text that is a stop string, or the beginning of one."""

    def __init__(self, stop: str) -> None:
        self.stop, self._tail = stop, ""
        self.places: list[int] = []
        """Where each kept character lies in the answer's text."""

    @property
    def is_found(self) -> bool:
        return self._tail.startswith(self.stop)

    def read(self, text: str, places: Sequence[int]) -> None:
        tail = self._tail + text
        start = tail.find(self.stop)
        if start < 0:
            start = next(i for i in range(len(tail) + 1) if self.stop.startswith(tail[i:]))
        self._tail, self.places = tail[start:], [*self.places, *places][start:]
