"""A benchmark's figures as text, as HTML and as CSV."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from specdec.analysis.bench.report import Figures, Report
from specdec.analysis.bench.verdicts import verdict
from specdec.io import markup
from specdec.io.escaping import for_csv, for_terminal

CSV_VERSION = 1
_WIDTH = 100
_DEPTHS_SHOWN = 5


def render(*blocks: Table | str) -> str:
    """Tables and wrapped paragraphs, with blank lines between them."""
    shown = []
    for block in blocks:
        buffer = io.StringIO()
        console = Console(file=buffer, width=_WIDTH, color_system=None, force_jupyter=False)
        console.print(Text(for_terminal(block)) if isinstance(block, str) else block)
        shown.append("\n".join(line.rstrip() for line in buffer.getvalue().splitlines()))
    return "\n\n".join(shown)


def render_html(*blocks: Table | str) -> str:
    """The same for a notebook."""

    def converted(grid: Table) -> markup.Html:
        header = [str(column.header) for column in grid.columns]
        rows = zip(*(map(str, column.cells) for column in grid.columns), strict=True)
        return markup.table(header, rows, [column.justify for column in grid.columns])

    shown = (block if isinstance(block, str) else converted(block) for block in blocks)
    return markup.page(*shown)._repr_html_()


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> Table:
    """The first `labels` columns hold names, and the others figures."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, title in enumerate(header):
        grid.add_column(title, justify="left" if column < labels else "right", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(for_terminal(cell)) for cell in row))
    return grid


def blocks_of(report: Report) -> tuple[Table | str, ...]:
    config, overall = report.config, report.overall
    title = (
        f"{config['target']}, batch {config['batch_size']}, temperature "
        f"{config['sampling']['temperature']}, on {config['device']} ({config['processor']}), "
        f"JAX {config['jax']}. Speeds exclude prefill and compilation. In brackets: 95% intervals."
    )
    speed = ["tokens/s", "speed-up", "tokens/round", "matched"]
    blocks: list[Table | str] = [title]
    if report.categories:
        rows = (
            [category, name, *_speeds(figures)]
            for category, group in report.categories.items()
            for name, figures in group.items()
        )
        blocks.append(table(["category", "method", *speed], rows, labels=2))
    costs = ["check", "draft", "rest", "first token s", "compile s", "weights GB", "caches GB"]
    return (
        *blocks,
        table(
            ["method", *speed, "accepted by depth"],
            ([name, *_speeds(each), _depths(each)] for name, each in overall.items()),
        ),
        table(["method", *costs], ([name, *_costs(each)] for name, each in overall.items())),
        *verdict(report),
    )


def _speeds(figures: Figures) -> list[str]:
    return [
        f"{figures.tokens_per_second:.1f}",
        f"{figures.speedup:.2f}",
        f"{figures.tokens_per_round:.2f}",
        f"{figures.matched}/{figures.answers}{'' if figures.exact else ' LOSSY'}",
    ]


def _depths(figures: Figures) -> str:
    return " ".join(f"{rate:.0%}" for rate in figures.acceptance_by_depth[:_DEPTHS_SHOWN])


def _costs(figures: Figures) -> list[str]:
    split = figures.split
    parts = (split.checking, split.drafting, split.rest)
    return [
        *("" if part is None else f"{part / split.total:.0%}" for part in parts),
        f"{figures.first_token_seconds:.2f}",
        f"{figures.compile_seconds:.1f}",
        f"{figures.weight_bytes / 1e9:.2f}",
        f"{figures.cache_bytes / 1e9:.2f}",
    ]


def write_csv(report: Report, path: str | os.PathLike[str]) -> None:
    """A row for each category and method. The overall rows have an empty category."""
    rows = [
        {"version": CSV_VERSION, "category": category, "method": name, **_cells(figures)}
        for category, group in {"": report.overall, **report.categories}.items()
        for name, figures in group.items()
    ]
    with open(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow({k: for_csv(v) if isinstance(v, str) else v for k, v in row.items()})


def _cells(figures: Figures) -> dict[str, Any]:
    cells = {
        key: value for key, value in vars(figures).items() if key not in ("speedups", "widths")
    }
    for key in ("tokens_per_second", "speedup"):
        interval = cells[key]
        cells |= {key: interval.value, f"{key}_low": interval.low, f"{key}_high": interval.high}
    cells |= {f"round_{part}": value for part, value in vars(cells.pop("split")).items()}
    cells["acceptance_by_depth"] = " ".join(f"{rate:.3f}" for rate in figures.acceptance_by_depth)
    return cells
