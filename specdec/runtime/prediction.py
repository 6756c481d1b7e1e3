"""Drafting from the caller's prediction of an answer, such as a file before its edit."""

from collections.abc import Sequence

import numpy as np

_LONGEST_MATCH, _SURE_MATCH = 32, 4
_START = [-1] * 4
"""Stands before both texts, so that they match at first."""


class Prediction:
    """Follows one answer through its prediction, and finds the place again where they part."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = np.array([*_START, *tokens], np.int32)
        self._shift = len(_START)
        """The place in the prediction minus that in the answer, when they last agreed."""
        self.is_sure = False
        """Whether the latest draft follows a match that is too long to be chance."""

    def draft(self, answer: Sequence[int]) -> list[int]:
        """What follows the longest match of the answer's end. A longer match gets more tokens."""
        end = [*_START, *answer[-_LONGEST_MATCH:]][-_LONGEST_MATCH:]
        places, matched = np.arange(1, len(self._tokens)), 0
        for back, token in enumerate(reversed(end), 1):
            agreeing = places[(places >= back) & (self._tokens[places - back] == token)]
            if not len(agreeing):
                break
            places, matched = agreeing, back
        self.is_sure = matched >= _SURE_MATCH
        if not matched:
            return []
        # Of equally long matches, the nearest to where the text would be without an edit.
        place = int(places[np.abs(places - self._shift - len(answer)).argmin()])
        if self.is_sure:
            self._shift = place - len(answer)
        draft = self._tokens[place : place + 3 * matched - 1]
        return draft[draft >= 0].tolist()
