"""Turns an answer's tokens into text as they arrive, at a cost that does not grow with the text."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence

from specdec.contracts import TextCodec
from specdec.io.tokenizer import Tokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"
_CHARACTER = 4
"""The most tokens of one character."""
_MOST_HELD = 32


class Detokenizer:
    """Decodes after the end of the prompt, since some tokenizers drop the space at a text's start.

    The library's streaming decoder finds where characters end. It has no answer for a text that
    stops inside a character, or for bytes that never make one, so the tokens that it is holding
    back are kept here too.
    """

    def __init__(
        self, codec: TextCodec | None, prompt: Sequence[int], skip_special_tokens: bool = True
    ) -> None:
        self._codec, self._skip = codec, skip_special_tokens
        self._decode: Callable[[list[int]], str] = codec.decode if codec else lambda _: ""
        if isinstance(codec, Tokenizer):
            self._decode = functools.partial(codec.decode, skip_special_tokens=self._skip)
        self._hidden: dict[int, str] = {}
        self._previous: list[int] = []
        """The tokens of the last whole piece of text."""
        self._held: list[int] = []
        self._given = ""
        """The part of the held tokens' text that has been returned, or that is the prompt's."""
        spoken = itertools.filterfalse(self._is_silent, reversed(prompt[-64:]))
        context = list(itertools.islice(spoken, 2 * _CHARACTER))[::-1]
        # With byte tokens, starting inside a character would spoil all that follow it.
        for size in range(_CHARACTER, 2 * _CHARACTER + 1):
            if self._restart(context[-size:])[:1] not in ("", BROKEN):
                break
        self._given = self._held_text()

    def add(self, token: int) -> str:
        """The text that this token makes certain."""
        if isinstance(self._codec, Tokenizer) and self._is_silent(token):
            return ""
        self._held.append(token)
        try:
            whole = self._step(token)
        except Exception:  # Invalid bytes have changed the previous piece's text as well.
            if not isinstance(self._codec, Tokenizer):
                raise
            fresh = self.unfinished()
            self._restart([token])
            self._given = self._held_text()
            return fresh
        if whole is not None:
            fresh = self._beyond_given(whole)
            self._previous, self._held, self._given = self._held, [], ""
            return fresh
        text, is_full = self._held_text(), len(self._held) >= _MOST_HELD
        certain = text.removesuffix(BROKEN) if is_full else text.rstrip(BROKEN)
        if fresh := self._beyond_given(certain):
            self._given = certain
        if is_full:
            self._restart(self._held[-_CHARACTER:] if text else self._previous[-_CHARACTER:])
            self._given = self._held_text().removesuffix(BROKEN)
        return fresh

    def unfinished(self) -> str:
        """What is left if the text ends here: replacement characters, for part of a character."""
        return self._beyond_given(self._held_text())

    def hidden_spelling(self, token: int) -> str:
        """How a special token that gives no text is spelled. Nothing for any other token."""
        if token not in self._hidden:
            if self._codec is None or not self._is_silent(token):
                return ""
            if isinstance(self._codec, Tokenizer):
                return self._codec.spelling(token)
            names = (name for name, index in self._codec.vocabulary.items() if index == token)
            self._hidden[token] = next(names, "").strip()
        return self._hidden[token]

    def _restart(self, tokens: list[int]) -> str:
        self._previous, self._held, self._given = [], [], ""
        self._stream = None
        if isinstance(self._codec, Tokenizer):
            self._stream = self._codec.decode_stream(self._skip)
        return "".join(map(self.add, tokens))

    def _step(self, token: int) -> str | None:
        if self._stream is not None:
            return self._stream(token)
        text = self._held_text()
        return text if text and not text.endswith(BROKEN) else None

    def _is_silent(self, token: int) -> bool:
        # Twice, since one space alone may be dropped.
        return not self._decode([token, token])

    def _held_text(self) -> str:
        if not self._held:
            return ""
        before, text = self._decode(self._previous), self._decode(self._previous + self._held)
        return text[len(before) :] if text.startswith(before) else self._decode(self._held)

    def _beyond_given(self, text: str) -> str:
        return text[len(os.path.commonprefix([text, self._given])) :]  # noqa: RUF071


class Transcript:
    """The text of an answer, token by token, up to its first stop string."""

    def __init__(
        self,
        codec: TextCodec | None,
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        self._detokenizer = Detokenizer(codec, prompt, skip_special_tokens)
        self._searches, self._skip = [_Search(stop) for stop in stops], skip_special_tokens
        self.pieces: list[str] = []
        """What each token made certain. Text waits while it could be the start of a stop string."""
        self.stopped = False
        self._waiting, self._length = "", 0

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
        text = self._waiting + text
        certain = len(text) - (self._length - min(starts, default=self._length))
        self.pieces.append(text[:certain])
        self._waiting, self.stopped = text[certain:], bool(found)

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
