"""How far a figure could move on other prompts of the same kind."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax.typing import ArrayLike
from scipy import stats


@dataclasses.dataclass(frozen=True)
class Interval:
    """A figure and its 95% interval. Fewer than three samples give no useful bounds."""

    value: float
    low: float | None = None
    high: float | None = None

    def __format__(self, spec: str) -> str:
        bounds = "" if self.low is None else f" ({self.low:{spec}}-{self.high:{spec}})"
        return f"{self.value:{spec}}{bounds}"


def of_totals(samples: ArrayLike | list, figure: Callable[..., np.ndarray]) -> Interval:
    """A positive `figure` of the columns' sums, with a jackknife interval on a log scale."""
    rows = np.asarray(samples, np.float64)
    totals, count = rows.sum(0), len(rows)
    value = float(figure(*totals))
    if count < 3:
        return Interval(value)
    error = np.log(figure(*(totals - rows).T)).std() * np.sqrt(count - 1)
    factor = float(np.exp(stats.t.ppf(0.975, count - 1) * error))
    return Interval(value, value / factor, value * factor)
