"""A corpus as token ids with its suffix array: building, saving and loading.

An index of version 1 is a safetensors file with two int32 arrays. `tokens` has the documents' ids,
each ended by -1, and `suffixes` their positions, sorted by the ids from there on. The metadata are
`format`, `version`, `tokenizer` (the vocabulary's SHA-256, or empty) and `crc32` (of the bytes of
`tokens` and then `suffixes`, as 8 hex digits).
"""

import array
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Array, Int

from specdec.contracts import Model
from specdec.errors import SpecdecError
from specdec.pytrees import pytree, static
from specdec.storage.atomic import atomic_write

SEPARATOR = -1
"""Ends every document, and sorts before every token."""

_MOST_TOKENS = 2**28
_FORMAT = "specdec-corpus-index"
_VERSION = 1
_HEADER_BYTES = 4096
_REBUILD = "Build it again with `specdec index`."
# A tokenizer's memory grows with its input, so long texts are cut where a word starts anyway.
_STRETCH = 2**16
_WORD_START = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")

_Path = str | os.PathLike[str]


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
        paths: _Path | Iterable[_Path],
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
    def check_destination(path: _Path) -> None:
        """Refuses a path that `save` would refuse, so that a long build is not wasted."""
        path = Path(path).expanduser()
        try:
            if not path.parent.is_dir():
                raise SpecdecError(f"There is no folder {path.parent}. Create it first.")
            is_ours = path.is_file() and (path.stat().st_size == 0 or _is_index(path))
            if path.exists() and not is_ours:
                raise SpecdecError(f"{path} exists and is not a corpus index. Choose another name.")
        except OSError as error:
            raise _unwritable(path, error) from error

    def save(self, path: _Path) -> None:
        """Writes the whole index or nothing. Replaces an index, but no other file."""
        self.check_destination(path)
        path = Path(path).expanduser().resolve()
        tokens, suffixes = np.asarray(self.tokens), np.asarray(self.suffixes)
        metadata = {
            "format": _FORMAT,
            "version": str(_VERSION),
            "tokenizer": self.fingerprint,
            "crc32": _checksum(tokens, suffixes),
        }
        try:
            with atomic_write(path) as partial:
                arrays = {"tokens": tokens, "suffixes": suffixes}
                partial.write_bytes(safetensors.numpy.save(arrays, metadata))
        except OSError as error:
            raise _unwritable(path, error) from error

    @classmethod
    def load(cls, path: _Path) -> "CorpusIndex":
        """Reads what `save` wrote."""
        path = Path(path).expanduser()
        try:
            if not _is_index(path):
                raise SpecdecError(f"{path} is not a corpus index. Make one with `specdec index`.")
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if (version := metadata.get("version")) != str(_VERSION):
                    raise SpecdecError(
                        f"{path} has format version {version!r:.20}, and this specdec reads "
                        f"{_VERSION}. Upgrade specdec, or build the index again."
                    )
                tokens, suffixes = file.get_tensor("tokens"), file.get_tensor("suffixes")
        except OSError as error:
            reason = error.strerror or error
            raise SpecdecError(f"Cannot read {path}: {reason}. Check the path.") from error
        except (safetensors.SafetensorError, TypeError) as error:
            raise SpecdecError(f"{path} is damaged ({error!s:.200}). {_REBUILD}") from error
        is_intact = metadata.get("crc32") == _checksum(tokens, suffixes) and "tokenizer" in metadata
        if not (is_intact and _is_well_formed(tokens, suffixes)):
            raise SpecdecError(f"{path} is damaged: its contents have changed. {_REBUILD}")
        return cls._on_device(tokens, suffixes, metadata["tokenizer"])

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


def _is_index(path: Path) -> bool:
    """Judged by the header alone, so that a damaged index is still recognised."""
    with path.open("rb") as file:
        head = file.read(_HEADER_BYTES)
    return head[4:9] == b"\0\0\0\0{" and f'"{_FORMAT}"'.encode() in head


def _is_well_formed(tokens: np.ndarray, suffixes: np.ndarray) -> bool:
    if not (tokens.dtype == suffixes.dtype == np.int32 and tokens.shape == (suffixes.size,)):
        return False
    return suffixes.ndim == 1 and tokens.size > 0 and tokens[-1] == tokens.min() == SEPARATOR


def _checksum(tokens: np.ndarray, suffixes: np.ndarray) -> str:
    return f"{zlib.crc32(suffixes.data, zlib.crc32(tokens.data)):08x}"


def _unwritable(path: Path, error: OSError) -> SpecdecError:
    return SpecdecError(f"Cannot write {path}: {error.strerror or error}. Choose another place.")
