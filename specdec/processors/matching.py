"""llguidance on the host: which tokens a grammar allows after a given answer."""

import functools
import hashlib
import re
import threading
from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np

from specdec.contracts import Model, TextCodec
from specdec.errors import SpecdecError
from specdec.processors.token_bytes import token_bytes

_MARKER = re.compile(r"<\S+>|\[\S+\]")
_BY_ID = re.compile(r"<\[([\d\s,*^-]+)\]>")


class Compiled:
    """A grammar for one model's tokens. Requests share it, and each follows a `Matcher`."""

    def __init__(self, lark: str, name: str, target: Model, eos_ids: Sequence[int]) -> None:
        from llguidance import LLMatcher, LLParserLimits

        tokenizer, self.eos_ids = target.info.tokenizer, tuple(sorted(set(eos_ids)))
        if tokenizer is None:
            raise SpecdecError(f"{name} needs a tokenizer, which {target.info.name} lacks.")
        if not self.eos_ids:
            raise SpecdecError(f"{name} needs an EOS to end the answer with, but eos_ids is empty.")
        self.vocabulary = _vocabulary(cast(Hashable, tokenizer), target.vocab_size, self.eos_ids)
        described = lark, tokenizer.fingerprint, target.vocab_size, self.eos_ids
        self.digest = hashlib.sha256(repr(described).encode()).digest()
        self.rolls_back = all(map(self._is_special, ",".join(_BY_ID.findall(lark)).split(",")))
        """llguidance loses its place if it takes back an ordinary token that was named by id."""
        limits = LLParserLimits(verbose_errors=False)
        # A parser that finds forced text allows only one tokenization of it, so it only drafts.
        self.masking, self.drafting = (
            LLMatcher(self.vocabulary, LLMatcher.grammar_from_lark(x), log_level=0, limits=limits)
            for x in (lark + '\n%llguidance {"no_forcing": true}', lark)
        )
        self.masking.compute_bitmask()
        if error := self.masking.get_error():
            raise SpecdecError(f"{name} cannot be enforced on this model: {summary(error)}")

    def _is_special(self, ids: str) -> bool:
        is_one = ids.isdecimal() and len(ids) < 10 and int(ids) < self.vocabulary.vocab_size
        return not ids or (is_one and self.vocabulary.is_special_token(int(ids)))


class Matcher:
    """Answers for any text, and fastest for one that is close to the last. Threads may share it."""

    def __init__(self, compiled: Compiled) -> None:
        self.compiled, self._lock = compiled, threading.Lock()
        self._masks, self._drafts = (
            _Cursor(compiled, x) for x in (compiled.masking, compiled.drafting)
        )

    def allowed(self, answer: np.ndarray) -> np.ndarray:
        """A bit for each next token. A text that is beyond repair may get any but an EOS."""
        with self._lock:
            if self._masks.seek(answer):
                bits = self._masks.parser.compute_bitmask()
                if not self._masks.parser.is_error():
                    return np.frombuffer(bits, np.int32)
        words = np.full(-(-self.compiled.vocabulary.vocab_size // 32), 2**32 - 1, np.uint32)
        for token in self.compiled.eos_ids:
            words[token // 32] ^= 1 << token % 32
        return words.view(np.int32)

    def forced(self, answer: np.ndarray) -> list[int]:
        """The tokens of the text that must follow. The last may yet merge with what comes next."""
        with self._lock:
            cursor = self._drafts
            certain = cursor.parser.compute_ff_tokens() if cursor.seek(answer) else []
            if not cursor.seek(np.append(answer, np.array(certain, np.int32))):
                return []
            rest = cursor.parser.compute_ff_bytes().partition(b"\xff")[0]  # Starts a special token.
            return certain + (self.compiled.vocabulary.tokenize_bytes(rest) if rest else [])

    def error(self, answer: Sequence[int]) -> SpecdecError | None:
        """Why the constraint has lost hold of this answer, if it has."""
        has_ended = len(answer) > 0 and answer[-1] in self.compiled.eos_ids
        with self._lock:
            if self._masks.seek(np.array(answer[: len(answer) - has_ended], np.int32)):
                return None
            return SpecdecError(
                f"The constraint cannot be enforced after {len(self._masks.read):,} tokens: "
                f"{self._masks.failure} Simplify it."
            )


class _Cursor:
    """A copy of a parser, and the tokens that it has read."""

    def __init__(self, compiled: Compiled, start: Any) -> None:
        self._compiled, self._start = compiled, start
        self.parser, self.read = start.deep_copy(), np.zeros(0, np.int32)
        self.failure = "it allows none of the model's tokens."

    def seek(self, answer: np.ndarray) -> bool:
        """Takes back and reads tokens. Returns whether the grammar allows all of `answer`."""
        size = min(len(answer), len(self.read))
        same = int(np.append(answer[:size] != self.read[:size], True).argmax())
        if error := self.parser.get_error():
            self.failure = summary(error)
        extra = len(self.read) - same
        if error or (extra and not (self._compiled.rolls_back and self.parser.rollback(extra))):
            self.parser, same = self._start.deep_copy(), 0
        rest = answer[same:].tolist()
        end = next((i for i, token in enumerate(rest) if token in self._compiled.eos_ids), None)
        if rest[:end]:
            same += self.parser.try_consume_tokens(rest[:end])
        self.read = answer[:same].copy()
        return same == len(answer) and not self.parser.is_error()


def summary(error: str) -> str:
    """llguidance's message on one line, without its listing of the grammar."""
    if "NoExtension" in error:
        return "the model's tokens cannot spell what must come next."
    if "coerce_one_of" in error:
        return "the options of a oneOf may overlap. Use anyOf."
    lines = (x for x in error.splitlines() if not re.match(r"\s*(\d*\s*\||\^+$|<)", x))
    text = " ".join(" ".join(lines).replace("json-schema:///", "").split())
    text = re.sub(r"^(at \d+\(\d+\): )?failed to compile JSON schema: ", "", text)
    return (text if len(text) < 400 else f"{text[:200]} ... {text[-200:]}").rstrip(".") + "."


class _Tokens:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: TextCodec, size: int, eos_ids: tuple[int, ...]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, eos_ids[0]
        self.tokens = [*token_bytes(cast(Hashable, tokenizer)), *[b""] * size][:size]
        added, special = tokenizer.added_ids, dict.fromkeys(eos_ids, "<eos>")
        for name, token in tokenizer.vocabulary.items():
            is_added = token < size and token in added
            if is_added and (not self.tokens[token] or token in special or _MARKER.fullmatch(name)):
                special[token] = name
        # Later ids win, so that a learned token is preferred to a byte-fallback one.
        self._ids = {x: token for token, x in enumerate(self.tokens) if x and token not in special}
        self._longest = max(map(len, self._ids), default=0)
        for token, name in special.items():
            self.tokens[token] = b"\xff" + name.encode()

    def __call__(self, text: bytes) -> list[int]:
        """The tokens of a part of a text, as the model most likely writes it."""
        # SentencePiece puts a space in front of what it encodes, but not after a line break.
        for before in ("", "\n"):
            try:
                tokens = self._tokenizer.encode(before + text.decode(), special_tokens=False)
            except (SpecdecError, UnicodeError):
                break
            pieces = [self.tokens[x] if x < len(self.tokens) else b"\xff" for x in tokens]
            for skipped in range(min(len(tokens), 3)):
                if b"".join(pieces[skipped:]) == text:
                    return tokens[skipped:]
        return self._longest_matches(text)

    def _longest_matches(self, text: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(text):
            pieces = (text[start : start + size] for size in range(self._longest, 0, -1))
            if (piece := next(filter(self._ids.__contains__, pieces), None)) is None:
                break
            tokens.append(self._ids[piece])
            start += len(piece)
        return tokens


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: TextCodec, size: int, eos_ids: tuple[int, ...]) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    wrapper = TokenizerWrapper(_Tokens(tokenizer, size, eos_ids))
    return LLTokenizer(wrapper, eos_token=[*eos_ids])
