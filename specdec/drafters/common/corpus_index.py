"""A corpus as token ids with its suffix array: building, saving and loading.

An index of version 1 is a safetensors file with two int32 arrays. `tokens` has the documents' ids,
each ended by -1, and `suffixes` their positions, sorted by the ids from there on. The metadata are
`format`, `version`, `tokenizer` (the vocabulary's SHA-256, or empty) and `crc32` (of the bytes of
`tokens` and then `suffixes`, as 8 hex digits).
"""

import array
import os
import re
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array, Int

from specdec.contracts import Model
from specdec.errors import SpecdecError
from specdec.pytrees import pytree, static
from specdec.storage.atomic import writing
from specdec.storage.sealed import Place, SealedFormat, destination

SEPARATOR = -1
"""Ends every document, and sorts before every token."""

_MOST_TOKENS = 2**28
_FILE = SealedFormat(
    "specdec-corpus-index",
    version="1",
    arrays=("tokens", "suffixes"),
    noun="corpus index",
    remedy="Make one with `specdec index`.",
)
# A tokenizer's memory grows with its input, so long texts are cut where a word starts anyway.
_STRETCH = 2**16
_WORD_START = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")


@pytree
class CorpusIndex:
    """What the `Corpus` drafter searches. Make one with `build`, `from_files` or `load`.

    Attributes:
        tokens: All documents, each followed by `SEPARATOR`.
        suffixes: Every position of `tokens`, ordered by the text that starts there.
        largest_id: The largest of `tokens`.
        fingerprint: Of the tokenizer, or empty if the model had none.
    """

    tokens: Int[Array, " n"]
    suffixes: Int[Array, " n"]
    largest_id: int = static()
    fingerprint: str = static()

    def __len__(self) -> int:
        """Tokens in the corpus, separators included."""
        return self.tokens.shape[0]

    @classmethod
    def build(cls, documents: Iterable[str | Sequence[int]], model: Model) -> "CorpusIndex":
        """Indexes texts or lists of token ids for `model`. Texts get no special tokens."""
        import pydivsufsort

        if isinstance(documents, str | bytes) or not isinstance(documents, Iterable):
            raise SpecdecError("documents must be a list. Put a single text in one: [text].")
        if not isinstance(model, Model):
            raise SpecdecError(f"model must come from specdec.load, not be {model!r:.60}.")
        tokens = _joined(documents, model)
        suffixes = pydivsufsort.divsufsort(tokens).astype(np.int32, copy=False)
        tokenizer = model.info.tokenizer
        return cls._on_device(tokens, suffixes, tokenizer.fingerprint if tokenizer else "")

    @classmethod
    def from_files(
        cls,
        paths: Place | Iterable[Place],
        model: Model,
        field: str | None = None,
        encoding: str | None = None,
    ) -> "CorpusIndex":
        """Indexes each text file whole, and `field` (or `text`) of each JSON or CSV record."""
        from specdec.io.prompts import read_documents

        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        files = (read_documents(path, field=field, encoding=encoding) for path in paths)
        return cls.build((document for file in files for document in file), model)

    @staticmethod
    def check_destination(path: Place) -> None:
        """Refuses a path that `save` would refuse, so that a long build is not wasted."""
        with writing(path := destination(path)):
            is_ours = path.is_file() and (path.stat().st_size == 0 or _FILE.recognises(path))
            if path.exists() and not is_ours:
                raise SpecdecError(f"{path} exists and is not a corpus index. Choose another name.")

    def save(self, path: Place) -> None:
        """Writes the whole index or nothing. Replaces an index, but no other file."""
        self.check_destination(path)
        arrays = np.asarray(self.tokens), np.asarray(self.suffixes)
        _FILE.write(destination(path), arrays, self.fingerprint)

    @classmethod
    def load(cls, path: Place) -> "CorpusIndex":
        """Reads what `save` wrote."""
        (tokens, suffixes), fingerprint = _FILE.read(path)
        if not _is_well_formed(tokens, suffixes):
            raise _FILE.damaged(path)
        return cls._on_device(tokens, suffixes, fingerprint)

    @classmethod
    def _on_device(
        cls, tokens: np.ndarray, suffixes: np.ndarray, fingerprint: str
    ) -> "CorpusIndex":
        return cls(jax.device_put(tokens), jax.device_put(suffixes), int(tokens.max()), fingerprint)


def _joined(documents: Iterable[str | Sequence[int]], model: Model) -> np.ndarray:
    joined = array.array("i")
    for number, document in enumerate(documents, 1):
        start = len(joined)
        for ids in _encoded(document, model) if isinstance(document, str) else [document]:
            joined.frombytes(_checked_ids(ids, number, model.vocab_size).tobytes())
            if len(joined) >= _MOST_TOKENS:
                raise SpecdecError(f"The corpus has over {_MOST_TOKENS:,} tokens. Use less text.")
        if len(joined) > start:
            joined.append(SEPARATOR)
    if not joined:
        raise SpecdecError("The corpus is empty. Give at least one document with text in it.")
    return np.frombuffer(joined, np.int32)


def _encoded(text: str, model: Model) -> Iterator[list[int]]:
    tokenizer = model.info.tokenizer
    if tokenizer is None:
        raise SpecdecError(f"{model.info.name} has no tokenizer. Give documents as token ids.")
    start = 0
    while start < len(text):
        cut = _WORD_START.search(text, start + _STRETCH, start + 2 * _STRETCH)
        end = cut.start() if cut else start + 2 * _STRETCH
        yield tokenizer.encode(text[start:end], special_tokens=False)
        start = end


def _checked_ids(document: Sequence[int], number: int, vocab_size: int) -> np.ndarray:
    problem = f"Document {number:,} must be text or a list of token ids"
    try:
        ids = np.asarray(document)
    except ValueError as error:
        raise SpecdecError(f"{problem}, not {document!r:.60}.") from error
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise SpecdecError(f"{problem}, not {document!r:.60}.")
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise SpecdecError(f"{problem} from 0 to {vocab_size - 1:,}, but has {outside[0]:,}.")
    return ids.astype(np.int32)


def _is_well_formed(tokens: np.ndarray, suffixes: np.ndarray) -> bool:
    if not (tokens.dtype == suffixes.dtype == np.int32 and tokens.shape == (suffixes.size,)):
        return False
    return suffixes.ndim == 1 and tokens.size > 0 and tokens[-1] == tokens.min() == SEPARATOR
