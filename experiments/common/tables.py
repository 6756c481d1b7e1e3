"""Rows of measurements as Markdown tables, and the columns that several tables share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from specdec.analysis import theory
from specdec.analysis.bench import intervals
from specdec.analysis.bench.figures import Figures

Row = dict[str, Any]
"""Values by column. The columns "X low" and "X high" hold the 95% interval of "X"."""


def markdown(rows: Sequence[Row]) -> str:
    """Padded, so that it reads well in a terminal too."""
    columns = [column for column in rows[0] if not column.endswith((" low", " high"))]
    cells = [columns, *([_cell(row, column) for column in columns] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in cells)


def _cell(row: Row, column: str) -> str:
    value, low, high = (row.get(column + end) for end in ("", " low", " high"))
    if not isinstance(value, float):
        return "" if value is None else str(value)
    text = f"{value:.0e}" if 0 < value < 0.005 else f"{value:.2f}"
    return text if low is None else f"{text} [{low:.2f}, {high:.2f}]"


def speed_columns(figures: Figures) -> Row:
    """The acceptance length and the speed-up of a method in a benchmark."""
    return {"acceptance length": figures.tokens_per_round} | interval_columns(
        "speed-up", figures.speedup
    )


def prediction_columns(figures: Figures, length: int) -> Row:
    """A draft model's speed-up beside what the formula of Leviathan et al. predicts for it."""
    given = figures.acceptance, length, figures.draft_step
    return {
        "acceptance rate": figures.acceptance,
        "draft length": length,
        "cost coefficient": figures.draft_step,
        **speed_columns(figures),
        "predicted by the paper": theory.speedup(*given),
        "predicted with verification cost": theory.speedup(*given, figures.widths),
    }


def speedup_columns(timings: Any, plain: Any) -> Row:
    """The speed-up over `plain`. Both hold the tokens and the seconds of each prompt."""
    samples = np.hstack([timings, plain])
    return interval_columns(
        "speed-up", intervals.of_totals(samples, lambda n, t, m, u: n / t / (m / u))
    )


def interval_columns(name: str, interval: intervals.Interval) -> Row:
    return {name: interval.value, f"{name} low": interval.low, f"{name} high": interval.high}
