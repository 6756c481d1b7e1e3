"""Keeps users' text from becoming special tokens on its way through a chat template.

Before the template runs, `BREAK` is put inside every spelling of such a token. The tokenizer then
finds only the tokens that the template wrote, and the text between them is encoded without `BREAK`.

Special tokens, and added tokens with which the template marks turns, are text in every message.
Only the assistant's words may spell a pair of special tags that prompts do not use, such as
[THINK]. An added token that is not special, such as <think>, stays a token, except in a tool's
result if the template has it.
"""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

import tokenizers


def unique_mark() -> str:
    """Digits survive trimming, changes of case, JSON and `repr`. No text holds these by chance."""
    return str(10**24 + secrets.randbelow(10**24))


BREAK = unique_mark()
_START = f"<{unique_mark()}>"


class Escaper:
    """Breaks the spellings of some tokens, even once a template has cut `deleted` out of them."""

    def __init__(self, spellings: Collection[str], deleted: Sequence[str] = ()) -> None:
        self._deleted = deleted
        self._breaks = {ord(each[0]): each[0] + BREAK for each in spellings}
        heads = (f"{re.escape(each[0])}(?={re.escape(each[1:])})" for each in sorted(spellings))
        self._pattern = re.compile("|".join(heads) or "(?!)")
        self._longest = max(map(len, spellings), default=0)
        self._beginnings = {
            each[:end] for each in spellings if not each[0].isalnum() for end in range(1, len(each))
        }

    def __call__(self, value: Any) -> Any:
        """A copy of a string, or of lists and dicts of them, that spells none of the tokens."""
        if isinstance(value, Mapping):
            return {self._key(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple | Set):
            return [self(item) for item in value]
        if not isinstance(value, str):
            return value
        # A template may join this text to another, which could complete a spelling.
        end = len(value.rstrip())
        for start in range(max(0, end - self._longest), end):
            if value[start:end] in self._beginnings:
                value = value[: start + 1] + BREAK + value[start + 1 :]
                break
        escaped = shortened = self._pattern.sub(rf"\g<0>{BREAK}", value)
        for text in self._deleted:
            shortened = shortened.replace(text, "")
        is_rejoined = shortened != escaped and self._pattern.search(shortened)
        return value.translate(self._breaks) if is_rejoined else escaped

    def _key(self, key: Any) -> Any:
        return self(key) if isinstance(key, str) and not key.isidentifier() else key


class EscapedEncoder:
    """Encodes text with `BREAK` in it. The library can only match all special tokens, or none."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._added = backend.get_added_tokens_decoder()
        # One tokenizer knows only the added tokens, and the other knows everything else.
        self._finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({_START: 0}, _START))
        self._plain = tokenizers.Tokenizer(backend.model)
        if backend.normalizer is not None:
            self._finder.normalizer = self._plain.normalizer = backend.normalizer
        if backend.pre_tokenizer is not None:
            self._plain.pre_tokenizer = backend.pre_tokenizer
        self._finder.add_tokens(list(self._added.values()))
        self._plain.add_tokens([tokenizers.AddedToken(_START, normalized=False)])
        self._ids = {self._finder.token_to_id(t.content): i for i, t in self._added.items()}

    def encode(self, text: str) -> list[int]:
        # Only `encode_batch` lets go of the GIL, and a long text must not stall other requests.
        (found,), texts, marks, done = self._finder.encode_batch([text]), [], [], 0
        for token, (start, end) in zip(found.ids, found.offsets, strict=True):
            # A token of one character has its `BREAK` behind it.
            if token in self._ids and not text.startswith(BREAK, end):
                texts.append(text[done:start])
                marks.append([self._ids[token]])
                done = end
        # Some tokenizers add a space at the very start only, so later text follows a stand-in.
        texts = [
            _START * (i > 0) + x.replace(BREAK, "") for i, x in enumerate([*texts, text[done:]])
        ]
        parts = zip(texts, self._plain.encode_batch(texts), [*marks, []], strict=True)
        return [
            token
            for i, (own, encoding, mark) in enumerate(parts)
            for token in self._plain_ids(own, encoding, i > 0) + mark
        ]

    def _plain_ids(self, text: str, found: tokenizers.Encoding, skipped: int) -> list[int]:
        ids: list[int] = []
        for token, (start, end) in list(zip(found.ids, found.offsets, strict=True))[skipped:]:
            added = self._added.get(token)
            if added is not None and added.special and added.content == text[start:end].strip():
                # Unigram and word vocabularies hold the special tokens as ordinary entries too.
                ids += [part.id for c in added.content for part in self._plain.model.tokenize(c)]
            else:
                ids.append(token)
        return ids
