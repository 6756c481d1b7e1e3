"""Rows of measurements as figures."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from common.tables import Row


def panels(
    rows: Sequence[Row], groups: Sequence[Sequence[str]], over: str, by: str | None
) -> Figure:
    """A panel for each group of columns, with a series for each value of the column `by`."""
    figure = Figure(figsize=(1 + 4.2 * len(groups), 3.4), layout="constrained")
    for axes, columns in zip(
        figure.subplots(1, len(groups), squeeze=False)[0], groups, strict=True
    ):
        _draw(axes, rows, columns, over, by)
    return figure


def _draw(
    axes: Axes, rows: Sequence[Row], columns: Sequence[str], over: str, by: str | None
) -> None:
    """Lines over a number, or bars for names."""
    groups = dict.fromkeys(row[by] if by else None for row in rows)
    series = [(group, column) for group in groups for column in columns]
    places = list(dict.fromkeys(row[over] for row in rows))
    named = isinstance(places[0], str)
    for index, (group, column) in enumerate(series):
        own = [row for row in rows if not by or row[by] == group]
        x = [row[over] for row in own]
        y, low, high = (
            np.array([row.get(column + end) for row in own], float) for end in ("", " low", " high")
        )
        title = group if isinstance(group, str | None) else f"{by} {group}"
        label = ", ".join(filter(None, [title, column if len(columns) > 1 else None]))
        errors = np.abs([y - low, high - y])
        if named:
            height = 0.8 / len(series)
            at = [places.index(name) - 0.4 + height * (index + 0.5) for name in x]
            axes.barh(at, y, height, xerr=errors, label=label)
        else:
            axes.errorbar(x, y, errors, fmt="o-", capsize=2, elinewidth=0.6, label=label)
    measured = columns[0] if len(columns) == 1 or "speed-up" in columns else ""
    if named:
        axes.set_yticks(range(len(places)), places)
        axes.set(xlabel=measured, ylim=(len(places) - 0.5, -0.5))
    else:
        axes.set(xlabel=over, ylabel=measured, xticks=places)
    if "speed-up" in columns:
        (axes.axvline if named else axes.axhline)(1, color="grey", linestyle="--", linewidth=1)
    if len(series) > 1:
        across = 1 if max(map(len, axes.get_legend_handles_labels()[1])) > 16 else 2
        axes.legend(
            frameon=False, fontsize=8, ncols=across, loc="lower left", bbox_to_anchor=(0, 1)
        )
