"""A benchmark's figures as pictures."""

import os
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from specdec.analysis.bench.figures import PLAIN
from specdec.analysis.bench.report import Report
from specdec.io.escaping import for_terminal
from specdec.storage.atomic import atomic_write

_LONGEST_LABEL = 44


def write_plots(report: Report, folder: str | os.PathLike[str]) -> None:
    """Writes `speedup.png` and `rounds.png`."""
    bars = (len(report.categories) + 1) * len(report.overall)
    figure = Figure(figsize=(9, min(2 + 0.2 * bars, 40)), layout="constrained")
    _speedups(figure.subplots(), report)
    _save(figure, Path(folder, "speedup.png"))

    figure = Figure(figsize=(14, 4), layout="constrained")
    for draw, axes in zip((_acceptance, _widths, _splits), figure.subplots(1, 3), strict=True):
        draw(axes, report)
    _save(figure, Path(folder, "rounds.png"))


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as partial:
        figure.savefig(partial, format="png", dpi=120)


def _label(text: str) -> str:
    """Dollar signs would start a formula, and a leading underscore would hide a legend's entry."""
    return " " + for_terminal(text)[:_LONGEST_LABEL].replace("$", r"\$")


def _methods(report: Report) -> list[str]:
    return [name for name in report.overall if name != PLAIN]


def _speedups(axes: Axes, report: Report) -> None:
    groups, names = [("overall", report.overall), *report.categories.items()], _methods(report)
    for index, name in enumerate(names):
        height = 0.8 / len(names)
        places = np.arange(len(groups)) - 0.4 + height * (index + 0.5)
        rows = [group[name] for _, group in groups]
        label = _label(name) + ("" if report.overall[name].exact else " (lossy)")
        axes.barh(places, [row.speedup.value for row in rows], height, label=label, alpha=0.75)
        for place, row in zip(places, rows, strict=True):
            axes.plot(row.speedups, [place] * len(row.speedups), "k.", markersize=4)
        overall = report.overall[name].speedup
        if overall.low and overall.high:
            axes.plot([overall.low, overall.high], places[[0, 0]], "k-|", linewidth=1)
    axes.axvline(1, color="grey", linestyle="--", label=" plain")
    axes.set_yticks(range(len(groups)), [_label(title) for title, _ in groups])
    axes.invert_yaxis()
    axes.set_xlabel("Speed-up over plain decoding (dots: single batches; line: 95% interval)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _acceptance(axes: Axes, report: Report) -> None:
    for name in _methods(report):
        rates = report.overall[name].acceptance_by_depth
        axes.plot(range(1, len(rates) + 1), rates, "o-", label=_label(name))
    axes.set(xlabel="Depth", ylabel="Accepted, once reached", ylim=(0, 1.05), title="Acceptance")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if _methods(report):
        axes.legend(frameon=False)


def _widths(axes: Axes, report: Report) -> None:
    widths = report.overall[PLAIN].widths
    axes.plot(range(1, len(widths) + 1), widths, "k-")
    axes.set(xlabel="Tokens in the pass", ylabel="Plain steps", title="The cost of verification")
    axes.set_ylim(0, 1.1 * max(widths))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _splits(axes: Axes, report: Report) -> None:
    rows, left = list(report.overall.values()), np.zeros(len(report.overall))
    parts = (("checking", "verification", "0.3"), ("drafting", "draft model", "0.55"))
    for part, label, shade in (*parts, ("rest", "the rest", "0.8")):
        costs = [max(getattr(row.split, part) or 0, 0) for row in rows]
        axes.barh(range(len(rows)), costs, left=left, label=label, color=shade)
        left = left + costs
    gains = [row.tokens_per_round for row in rows]
    axes.plot(gains, range(len(rows)), "rD", label="acceptance length")
    axes.set_yticks(range(len(rows)), [_label(name) for name in report.overall])
    axes.set(xlabel="Plain steps", title="A round's cost and gain", ylim=(len(rows) - 0.5, -1.5))
    axes.legend(frameon=False, ncols=2, loc="upper left")
