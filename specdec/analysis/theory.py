"""The formulas of Leviathan et al. (arXiv 2211.17192), with the cost of verification added.

They take each draft token to be accepted independently, with the probability `acceptance`. Costs
are in plain decoding steps: `draft_step` for one forward pass of the draft model, and `widths[n]`
for the target's over `n` draft tokens. Without `widths`, verification is free, as in the paper.
"""

from collections.abc import Sequence

import numpy as np
from scipy import optimize

from specdec.errors import check_integer, check_number


def tokens_per_round(acceptance: float, length: int) -> float:
    """The expected acceptance length with `length` draft tokens. It counts the bonus token."""
    check_number("acceptance", acceptance, 0, 1)
    check_integer("length", length, 0)
    if acceptance == 1:
        return length + 1.0
    return (1 - acceptance ** (length + 1)) / (1 - acceptance)


def pass_cost(widths: Sequence[float] | None, guesses: float) -> float:
    """A forward pass over that many draft tokens. Beyond `widths`, it grows in proportion."""
    if widths is None:
        return 1.0
    known = np.interp(guesses, np.arange(len(widths)), widths)
    return float(known * max((guesses + 1) / len(widths), 1))


def speedup(
    acceptance: float, length: int, draft_step: float = 0.0, widths: Sequence[float] | None = None
) -> float:
    """The expected speed against plain decoding."""
    check_number("draft_step", draft_step, 0)
    return tokens_per_round(acceptance, length) / (length * draft_step + pass_cost(widths, length))


def extra_arithmetic(acceptance: float, length: int, draft_share: float = 0.0) -> float:
    """Operations a token against plain decoding. The draft needs `draft_share` of the target's."""
    check_number("draft_share", draft_share, 0)
    return (length * draft_share + length + 1) / tokens_per_round(acceptance, length)


def best_length(
    acceptance: float, draft_step: float, widths: Sequence[float] | None = None, longest: int = 32
) -> int:
    """The fastest fixed length. 0 means that plain decoding wins."""
    check_integer("longest", longest, 0)
    return max(range(longest + 1), key=lambda n: speedup(acceptance, n, draft_step, widths))


def break_even(
    length: int, draft_step: float, widths: Sequence[float] | None = None
) -> float | None:
    """The acceptance at which this length matches plain decoding. None if none is enough."""

    def gain(acceptance: float) -> float:
        return speedup(acceptance, length, draft_step, widths) - 1

    if gain(0) >= 0:
        return 0.0
    return float(optimize.brentq(gain, 0, 1)) if gain(1) >= 0 else None
