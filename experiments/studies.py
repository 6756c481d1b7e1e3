"""Runs a launcher's studies, and writes each one's rows as JSON, as a table and as a figure."""

import dataclasses
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging
from lab import Lab
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from ml_collections import config_flags

import specdec
from specdec.analysis.bench.journal import Journal, environment

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    """A measurement and its figure: a panel for each group of columns, a line for each `by`."""

    measure: Callable[[Lab], Iterable[Row]]
    x: str
    panels: Sequence[Sequence[str]]
    by: str | None = None


def launch(name: str, studies: Sequence[Study]) -> None:
    named = {study.measure.__name__: study for study in studies}
    default = Path(__file__).parents[1] / "configs" / f"{name}.py"
    config = config_flags.DEFINE_config_file("config", str(default))
    out = flags.DEFINE_string("out", f"results/{name}", "Finished parts in it are not run again.")
    parts = flags.DEFINE_list("parts", list(named), "What to measure.")
    quick = flags.DEFINE_bool("quick", False, "Tiny sizes, only to see that everything runs.")
    flags.register_validator("parts", lambda parts: set(parts) <= set(named), f"from {list(named)}")

    def main(extra: list[str]) -> None:
        if extra[1:]:
            raise app.UsageError(f"Unexpected arguments: {extra[1:]}")
        logging.set_verbosity(logging.WARNING)
        specdec.cache_compilations()
        if quick.value:
            config.value.update(config.value.quick)
        try:
            for part in parts.value:
                _run(named[part], Lab(config.value), Path(out.value, part))
        except specdec.SpecdecError as error:
            sys.exit(str(error))

    app.run(main)


def _run(study: Study, lab: Lab, stem: Path) -> None:
    print(f"## {stem.name}\n\n{study.measure.__doc__}\n", flush=True)
    settings = json.loads(lab.config.to_json()) | environment()
    with Journal(stem.with_suffix(".jsonl"), settings) as journal:
        if not list(journal):
            journal.append({"rows": list(study.measure(lab))})
        (rows,) = (entry["rows"] for entry in journal)
    table = _markdown(rows)
    stem.with_suffix(".md").write_text(table, encoding="utf-8")
    print(table, flush=True)

    figure = Figure(figsize=(1 + 4.2 * len(study.panels), 3.4), layout="constrained")
    for axes, columns in zip(
        figure.subplots(1, len(study.panels), squeeze=False)[0], study.panels, strict=True
    ):
        _draw(axes, study, columns, rows)
    figure.savefig(stem.with_suffix(".png"), dpi=90)


def _markdown(rows: Sequence[Row]) -> str:
    def cell(row: Row, column: str) -> str:
        value, low, high = (row.get(column + end) for end in ("", " low", " high"))
        if not isinstance(value, float):
            return "" if value is None else str(value)
        text = f"{value:.0e}" if 0 < value < 0.005 else f"{value:.2f}"
        return text if low is None else f"{text} [{low:.2f}, {high:.2f}]"

    columns = [column for column in rows[0] if not column.endswith((" low", " high"))]
    lines = [columns, ["---"] * len(columns), *([cell(row, c) for c in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _draw(axes: Axes, study: Study, columns: Sequence[str], rows: Sequence[Row]) -> None:
    """Lines over a number, or bars for names."""
    groups = dict.fromkeys(row[study.by] if study.by else None for row in rows)
    series = [(group, column) for group in groups for column in columns]
    places = list(dict.fromkeys(row[study.x] for row in rows))
    named = isinstance(places[0], str)
    for index, (group, column) in enumerate(series):
        own = [row for row in rows if not study.by or row[study.by] == group]
        x = [row[study.x] for row in own]
        y, low, high = (
            np.array([row.get(column + end) for row in own], float) for end in ("", " low", " high")
        )
        title = group if isinstance(group, str | None) else f"{study.by} {group}"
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
        axes.set(xlabel=study.x, ylabel=measured, xticks=places)
    if "speed-up" in columns:
        (axes.axvline if named else axes.axhline)(1, color="grey", linestyle="--", linewidth=1)
    if len(series) > 1:
        across = 1 if max(map(len, axes.get_legend_handles_labels()[1])) > 16 else 2
        axes.legend(
            frameon=False, fontsize=8, ncols=across, loc="lower left", bbox_to_anchor=(0, 1)
        )
