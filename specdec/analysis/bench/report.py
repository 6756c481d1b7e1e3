"""A benchmark's result, as tables and as CSV."""

import csv
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from specdec.analysis.bench.figures import Figures, summarize
from specdec.analysis.bench.tables import Printable, Table, table
from specdec.analysis.bench.verdicts import verdict
from specdec.io.escaping import for_csv, for_terminal

CSV_VERSION = 1
_DEPTHS_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Report(Printable):
    """What `benchmark` found. `overall[method]` and `categories[name][method]` are `Figures`."""

    config: Mapping[str, Any]
    overall: dict[str, Figures]
    categories: dict[str, dict[str, Figures]]

    @classmethod
    def from_entries(cls, config: Mapping[str, Any], entries: Iterable[dict]) -> "Report":
        figures = summarize(config["methods"], entries)
        named = {name or "(none)": group for name, group in figures.items() if name is not None}
        return cls(config, figures[None], named if len(named) > 1 else {})

    @property
    def _is_judged(self) -> bool:
        return any(each.judged or each.cut for each in self.overall.values())

    def _blocks(self) -> tuple[Table | str, ...]:
        config, overall = self.config, self.overall
        title = (
            f"{config['target']}, batch {config['batch_size']}, temperature "
            f"{config['sampling']['temperature']}, on {config['device']} ({config['processor']}), "
            f"JAX {config['jax']}. Speeds exclude prefill and compilation. In brackets: 95% "
            "intervals."
        )
        speed = ["tokens/s", "speed-up", "acceptance length", "matched"]
        is_judged = self._is_judged
        speed += ["accuracy"] * is_judged
        blocks: list[Table | str] = [title]
        if self.categories:
            rows = (
                [category, _named(name, figures), *_speeds(figures, is_judged)]
                for category, group in self.categories.items()
                for name, figures in group.items()
            )
            blocks.append(table(["category", "method", *speed], rows, labels=2))
        costs = ["verify", "draft", "rest", "first token s", "compile s", "weights GB", "caches GB"]
        return (
            *blocks,
            table(
                ["method", *speed, "accepted by depth"],
                (
                    [_named(name, each), *_speeds(each, is_judged), _depths(each)]
                    for name, each in overall.items()
                ),
            ),
            table(["method", *costs], ([name, *_costs(each)] for name, each in overall.items())),
            *verdict(overall),
        )


def _named(name: str, figures: Figures) -> str:
    return f"{name} ({figures.warmth})" if figures.warmth else name


def _speeds(figures: Figures, is_judged: bool) -> list[str]:
    accuracy = "" if figures.accuracy is None else f"{figures.accuracy:.1%} of {figures.judged}"
    if figures.cut:
        accuracy = f"{accuracy} ({figures.cut} cut off)".lstrip()
    return [
        f"{figures.tokens_per_second:.1f}",
        f"{figures.speedup:.2f}",
        f"{figures.tokens_per_round:.2f}",
        f"{figures.matched}/{figures.answers}{'' if figures.exact else ' LOSSY'}",
        *[accuracy] * is_judged,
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
        {
            "version": CSV_VERSION,
            "category": category,
            "method": name,
            **_cells(figures, report._is_judged),
        }
        for category, group in {"": report.overall, **report.categories}.items()
        for name, figures in group.items()
    ]
    with open(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            texts = {k: for_csv(for_terminal(v)) for k, v in row.items() if isinstance(v, str)}
            writer.writerow(row | texts)


def _cells(figures: Figures, is_judged: bool) -> dict[str, Any]:
    left_out = ("speedups", "widths", "native", "head", "judged", "correct", "cut")
    cells = {k: v for k, v in vars(figures).items() if k not in left_out}
    for key in ("tokens_per_second", "speedup"):
        interval = cells[key]
        cells |= {key: interval.value, f"{key}_low": interval.low, f"{key}_high": interval.high}
    cells["warmth"] = str(figures.warmth or "")
    cells |= {f"round_{part}": value for part, value in vars(cells.pop("split")).items()}
    cells["acceptance_by_depth"] = " ".join(f"{rate:.3f}" for rate in figures.acceptance_by_depth)
    if is_judged:
        cells |= {key: getattr(figures, key) for key in ("judged", "correct", "accuracy", "cut")}
    return cells
