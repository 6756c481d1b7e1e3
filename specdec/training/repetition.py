"""Noticing text that has fallen into a loop."""

from collections.abc import Sequence

import numpy as np

_LONGEST_PHRASE = 64
_FEWEST_COPIES = 3
_SHORTEST_LOOP = 10


def is_repetitive(tokens: Sequence[int]) -> bool:
    """Whether a token or a phrase occurs at least 3 times running, over at least 10 tokens."""
    ids = np.asarray(tokens)
    for period in range(1, min(_LONGEST_PHRASE, len(ids) // _FEWEST_COPIES) + 1):
        repeats = max(_SHORTEST_LOOP, _FEWEST_COPIES * period) - period
        if b"\1" * repeats in (ids[period:] == ids[:-period]).tobytes():
            return True
    return False
