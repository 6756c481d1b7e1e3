"""A memory on disk: the entries of one scope."""

import numpy as np

from specdec.drafters.memory.table import WORDS
from specdec.errors import SpecdecError
from specdec.storage.sealed import Place, SealedFormat, destination

_FILE = SealedFormat(
    "specdec-memory",
    version="1",  # Covers the layout of an entry and the keys of the n-grams.
    arrays=("entries",),
    noun="memory file",
    remedy="It is left as it is. Name another file, or delete it.",
    sums_tokenizer=True,
    mode=0o600,  # The answers can be read from it.
)


def write(place: Place, entries: np.ndarray, tokenizer: str) -> None:
    """It replaces only an intact memory of this tokenizer."""
    if (path := destination(place)).exists() and read(path)[1] != tokenizer:
        raise SpecdecError(f"{path} is the memory of another tokenizer. {_FILE.remedy}")
    _FILE.write(path, [entries], tokenizer)


def read(place: Place) -> tuple[np.ndarray, str]:
    """The entries and the tokenizer's fingerprint."""
    (entries,), tokenizer = _FILE.read(place)
    if entries.dtype != np.uint32 or entries.shape[1:] != (WORDS,):
        raise _FILE.damaged(place)
    return entries, tokenizer
