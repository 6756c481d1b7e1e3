"""Turns an answer's tokens into text as they arrive, at a cost that does not grow with the text."""

import itertools
import os
from collections.abc import Callable, Sequence

from specdec.contracts import TextCodec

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
        if self._is_silent(token):
            return ""
        self._held.append(token)
        try:
            whole = self._step(token)
        except Exception:  # Invalid bytes have changed the previous piece's text as well.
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
        return self._codec.spelling(token) if self._codec and self._is_silent(token) else ""

    def _restart(self, tokens: list[int]) -> str:
        self._previous, self._held, self._given = [], [], ""
        if self._codec is not None:  # Without one, every token is silent.
            self._step: Callable[[int], str | None] = self._codec.decode_stream(self._skip)
        return "".join(map(self.add, tokens))

    def _decode(self, tokens: list[int]) -> str:
        return self._codec.decode(tokens, skip_special_tokens=self._skip) if self._codec else ""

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
