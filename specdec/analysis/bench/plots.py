"""A benchmark's figures as pictures. Each names its models and settings."""

import functools
import io
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from specdec.analysis.bench.figures import PLAIN, Figures
from specdec.analysis.bench.intervals import Interval
from specdec.analysis.bench.report import Report, Sweep, named

_LONGEST_LABEL, _WIDTH, _HEIGHT = 44, 6.4, 3.9
_FONT = "DejaVu Sans"
# Users' text is no formula, and publishers refuse Type 3 fonts.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}
_STYLE |= {"font.family": _FONT, "font.size": 9, "legend.frameon": False, "legend.fontsize": 8}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False}
_AXES = {"speedup": "Speed-up over plain decoding", "acceptance_length": "Acceptance length"}


@mpl.rc_context(_STYLE)
def draw(shown: Report | Sweep) -> dict[str, Figure]:
    """The figures, by the names of their files."""
    figures: dict[str, Figure] = {}

    def new(name: str, height: float = _HEIGHT, panels: int = 1) -> Any:
        figure = figures[name] = Figure((_WIDTH, min(height, 40)), layout="constrained")
        figure.suptitle(textwrap.fill(_legible(shown.caption), 105), fontsize=7)
        return figure.subplots(1, panels)

    if isinstance(shown, Sweep):
        for axes, field in zip(new("sweep", panels=2), _AXES, strict=True):
            _sweep(axes, shown, field)
    else:
        methods = {name: each for name, each in shown.overall.items() if name != PLAIN}
        height = 2.2 + 0.17 * (len(shown.categories) + 1) * (len(methods) + 1)
        _categories(new("speedup", height), shown, "speedup")
        _categories(new("acceptance", height), shown, "acceptance_length")
        _depths(new("depth"), methods)
        if any(each.by_position for each in methods.values()):
            _positions(new("position"), methods)
        _rounds(new("rounds", 2.2 + 0.35 * len(shown.overall)), shown.overall)
        _widths(new("verification"), shown.overall[PLAIN].widths)
    for figure in figures.values():
        handles, labels = figure.axes[0].get_legend_handles_labels()
        if labels:
            columns = max(1, min(4, 100 // (max(map(len, labels)) + 8)))
            figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    return figures


@mpl.rc_context(_STYLE)
def rendered(figure: Figure, form: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=form, dpi=150)
    figure.set_layout_engine("none")  # Half of the time goes to the layout, which is now known.
    return file.getvalue()


@functools.cache
def _characters() -> set[int]:
    return set(font_manager.get_font(font_manager.findfont(_FONT)).get_charmap())


def _legible(text: str) -> str:
    """Spells out what would be an empty box, or would not show."""
    return "".join(
        x if x.isprintable() and ord(x) in _characters() else ascii(x)[1:-1] for x in text
    )


def _label(name: str, figures: Figures | None = None) -> str:
    """A leading underscore would hide a legend's entry."""
    text, half = _legible(name), _LONGEST_LABEL // 2
    text = text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[-half:]}"
    if figures is None:
        return text
    return f" {named(text, figures)}{'' if figures.exact else ' (lossy)'}"


def _bars(intervals: Sequence[Interval]) -> tuple[list[float], np.ndarray]:
    """The values, and how far their error bars reach."""
    reaches = [(x.value - (x.low or np.nan), (x.high or np.nan) - x.value) for x in intervals]
    return [x.value for x in intervals], np.array(reaches).T


def _categories(axes: Axes, report: Report, field: str) -> None:
    groups = [("overall", report.overall), *report.categories.items()]
    names = [name for name in report.overall if name != PLAIN]
    for index, name in enumerate(names):
        height = 0.8 / len(names)
        places = np.arange(len(groups)) - 0.4 + height * (index + 0.5)
        values, errors = _bars([getattr(group[name], field) for _, group in groups])
        label, thin = _label(name, report.overall[name]), {"linewidth": 0.8, "capsize": 2}
        axes.barh(places, values, height, xerr=errors, label=label, error_kw=thin)
    axes.axvline(1, color="grey", linestyle="--", linewidth=1, label=" plain")
    axes.set_yticks(range(len(groups)), [_label(title) for title, _ in groups])
    axes.invert_yaxis()
    axes.set(xlabel=f"{_AXES[field]}, with 95% intervals", xlim=(0, None))


def _counted(axes: Axes, label: str, values: Sequence[float], counts: Sequence[int]) -> None:
    (line,) = axes.plot(range(1, len(values) + 1), values, "o-", markersize=4, label=label)
    style: Any = {"textcoords": "offset points", "fontsize": 6, "color": line.get_color()}
    for place, (value, count) in enumerate(zip(values, counts, strict=False), 1):
        axes.annotate(str(count), (place, value), (3, 4), **style)


def _depths(axes: Axes, methods: dict[str, Figures]) -> None:
    for name, each in methods.items():
        _counted(axes, _label(name, each), each.acceptance_by_depth, each.offered_by_depth)
    axes.set(xlabel="Depth (beside each point: how often it was reached)", ylim=(0, 1.08))
    axes.set_ylabel("Accepted, once reached")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _positions(axes: Axes, methods: dict[str, Figures]) -> None:
    for name, each in methods.items():
        lengths = [x.acceptance_length for x in each.by_position]
        _counted(axes, _label(name, each), lengths, [x.rounds for x in each.by_position])
    longest = max((each.by_position for each in methods.values()), key=len)
    axes.set_xticks(range(1, len(longest) + 1), [x.name for x in longest])
    axes.set(xlabel="Position in the answer (beside each point: its rounds)", ylim=(0.9, None))
    axes.set_ylabel(_AXES["acceptance_length"])


def _rounds(axes: Axes, methods: dict[str, Figures]) -> None:
    rows, left = list(methods.values()), np.zeros(len(methods))
    parts = (("drafting", "draft", "C0"), ("checking", "verify", "0.4"), ("rest", "rest", "0.8"))
    for part, label, colour in parts:
        costs = [getattr(row.split, part) or 0 for row in rows]
        axes.barh(range(len(rows)), costs, 0.6, left=left, label=label, color=colour)
        left = left + costs
    gains = [row.tokens_per_round for row in rows]
    axes.plot(gains, range(len(rows)), "rD", label="acceptance length")
    axes.set_yticks(range(len(rows)), [_label(*each) for each in methods.items()])
    axes.invert_yaxis()
    doubt = "" if all(row.split.clocked for row in rows) else " (its parts are estimates)"
    axes.set_xlabel(f"The cost of a round, in plain steps{doubt}")


def _widths(axes: Axes, widths: list[float]) -> None:
    axes.plot(range(1, len(widths) + 1), widths, "k-")
    axes.set(xlabel="Tokens a row in the target's pass", ylabel="Its cost, in plain steps")
    axes.set_ylim(0, 1.1 * max(widths))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _sweep(axes: Axes, sweep: Sweep, field: str) -> None:
    """Along the batch size if that varies, with a line for each method and temperature."""
    is_by_rows = len({each.setting["batch_size"] for each in sweep.reports}) > 1
    along, other = ("batch_size", "temperature")[:: 1 if is_by_rows else -1]
    ticks, levels = (sorted({x.setting[key] for x in sweep.reports}) for key in (along, other))
    lines: dict[tuple[str, Any], dict[int, Figures]] = {}
    for report in sorted(sweep.reports, key=lambda each: each.setting[along]):
        for name in (name for name in report.overall if name != PLAIN):
            line = lines.setdefault((name, report.setting[other]), {})
            line[ticks.index(report.setting[along])] = report.overall[name]
    names = list(dict.fromkeys(name for name, _ in lines))
    for index, ((name, level), line) in enumerate(lines.items()):
        values, errors = _bars([getattr(each, field) for each in line.values()])
        label = _label(name, next(iter(line.values()))) + f", T={level:g}" * (len(levels) > 1)
        form = ("o-", "s--", "^:", "v-.")[levels.index(level) % 4]
        places = np.array([*line]) + 0.15 * (index / len(lines) - 0.5)  # Error bars stand apart.
        style: Any = {"color": f"C{names.index(name)}", "markersize": 4, "elinewidth": 0.8}
        axes.errorbar(places, values, errors, fmt=form, label=label, **style)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
    axes.set(xlabel=(sweep.rows_name if is_by_rows else along).capitalize(), ylabel=_AXES[field])
