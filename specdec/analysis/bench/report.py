"""The result of a benchmark or a sweep, as tables and as CSV."""

import csv
import dataclasses
import io
import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from specdec.analysis.bench.answers import Answer
from specdec.analysis.bench.figures import PLAIN, Figures, summarize
from specdec.analysis.bench.tables import READING, Printable, Table, table
from specdec.analysis.bench.upgrades import upgraded_entry
from specdec.analysis.bench.verdicts import verdict
from specdec.contracts import Sampling
from specdec.errors import SpecdecError
from specdec.io.escaping import for_csv, for_terminal

CSV_VERSION = 1
_DEPTHS_SHOWN = 6
_SPEEDS = ("tokens/s", "speed-up", "acceptance length", "matched")
_NOT_IN_CSV = ("speedups", "widths", "native", "head", "judged", "correct", "cut", "drafts")


@dataclasses.dataclass(frozen=True)
class Report(Printable):
    """What `benchmark` found. `overall[method]` and `categories[name][method]` are `Figures`.

    `answers` has each method's `Answer` to each prompt. Results of version 1 hold none.
    """

    config: Mapping[str, Any]
    overall: dict[str, Figures]
    categories: dict[str, dict[str, Figures]]
    answers: Sequence[Answer] = dataclasses.field(default=(), repr=False)

    @classmethod
    def from_entries(cls, config: Mapping[str, Any], entries: Iterable[dict]) -> "Report":
        names, stored = list(config["methods"]), [*map(upgraded_entry, entries)]
        figures = summarize(names, stored)
        groups = {name or "(none)": group for name, group in figures.items() if name is not None}
        answers = [
            Answer.read(name, number, plain["prompt"], turn[name]["rows"][row])
            for entry in stored
            for number, turn in enumerate(entry.get("turns", ()), 1)
            for row, plain in enumerate(turn[PLAIN]["rows"])
            for name in names * ("text" in plain)
        ]
        return cls(config, figures[None], groups if len(groups) > 1 else {}, answers)

    def mean_of_categories(self, method: str) -> float:
        """The acceptance length as SPEED-Bench averages it. `overall` pools all rounds."""
        groups = self.categories.values() or [self.overall]
        return statistics.mean(group[method].tokens_per_round for group in groups)

    @property
    def setting(self) -> dict[str, Any]:
        """What a sweep varies. With `concurrency`, `batch_size` is the same number."""
        shared = {key: self.config.get(key) for key in ("batch_size", "concurrency")}
        return {"temperature": self.config["sampling"]["temperature"], **shared}

    @property
    def heading(self) -> str:
        return Sweep([self]).heading

    @property
    def caption(self) -> str:
        return Sweep([self]).caption

    @property
    def _is_judged(self) -> bool:
        return any(each.judged or each.cut for each in self.overall.values())

    def _blocks(self) -> tuple[Table | str, ...]:
        blocks = [f"{self.caption} {READING}", *self._by_category(), overview([self], brief=True)]
        if any(each.drafted for each in self.overall.values()):
            blocks += ["Draft tokens accepted, of those that were reached:"]
            blocks += [self._series("depth", _by_depth)]
            if self.answers:
                blocks += ["Acceptance length by position in the answer, with its rounds:"]
                blocks += [self._series("position", _by_position)]
        costs = ["draft", "verify", "rest", "clocked", "first token s", "compile s"]
        rows = ([name, *_costs(each)] for name, each in self.overall.items())
        blocks.append(table(["method", *costs, "weights GB", "caches GB"], rows))
        if not all(each.split.clocked for each in self.overall.values()):
            blocks.append("A share with ~ is an estimate, from passes timed alone.")
        return (*blocks, *verdict(self.overall))

    def _by_category(self) -> list[Table | str]:
        if not self.categories:
            return []
        rows = [
            [category, named(name, figures), *_speeds(figures, self._is_judged)]
            for category, group in self.categories.items()
            for name, figures in group.items()
        ]
        means = (f"{self.mean_of_categories(x):.2f} for {x}" for x in self.overall if x != PLAIN)
        note = f"The mean of the categories' acceptance lengths: {', '.join(means) or '1'}."
        if self.config["batch_size"] > 1:
            note += " For their speeds, a batch's time is divided among its answers by rounds."
        header = ["category", "method", *_SPEEDS, *["accuracy"] * self._is_judged]
        return [table(header, rows, labels=2), note]

    def _series(self, title: str, cells: Callable[[Figures], dict[str, str]]) -> Table:
        rows = {name: cells(each) for name, each in self.overall.items() if each.drafted}
        header = max(rows.values(), key=len, default={})
        body = ([name, *(row.get(key, "") for key in header)] for name, row in rows.items())
        return table([title, *header], body)


@dataclasses.dataclass(frozen=True)
class Sweep(Printable):
    """Benchmarks of one target and workload under several settings, as one table."""

    reports: Sequence[Report]

    def __post_init__(self) -> None:
        if not (self.reports and all(isinstance(each, Report) for each in self.reports)):
            raise SpecdecError("A Sweep takes a list of the reports that benchmark returns.")
        if len({(each.config["target"], each.config["prompts"]) for each in self.reports}) > 1:
            raise SpecdecError("The reports of a Sweep must have one target and the same prompts.")

    @property
    def heading(self) -> str:
        return f"{self.reports[0].config['target']}, {self._settings}"

    @property
    def caption(self) -> str:
        """The models, the settings and the machine."""
        config, overall = self.reports[0].config, self.reports[0].overall
        figures = (each for report in self.reports for each in report.overall.values())
        names = dict.fromkeys(name for each in figures for name in each.drafts)
        drafts = ", ".join("itself" if name == config["target"] else name for name in names)
        limits = _listed(x.config["max_new_tokens"] for x in self.reports)
        return (
            f"{config['target']} ({config['target bytes'] / 1e9:.2f} GB)"
            f"{f' with {drafts}' if drafts else ''}, {self._settings}; {overall[PLAIN].answers} "
            f"answers of up to {limits} tokens, on "
            f"{config['device']} ({config['processor']}), JAX {config['jax']}."
        )

    @property
    def rows_name(self) -> str:
        return "concurrency" if any(x.setting["concurrency"] for x in self.reports) else "batch"

    @property
    def _settings(self) -> str:
        parts = [f"{self.rows_name} {_listed(x.config['batch_size'] for x in self.reports)}"]
        for key, neutral in vars(Sampling()).items():
            values = _listed(x.config["sampling"].get(key, neutral) for x in self.reports)
            parts += [f"{key} {values}"] * (key == "temperature" or values != f"{neutral:g}")
        return ", ".join(parts)

    def _blocks(self) -> tuple[Table | str, ...]:
        verdicts = (
            f"At {Sweep([x])._settings}: {verdict(x.overall)[-1].removeprefix('Verdict: ')}"
            for x in self.reports
        )
        return f"{self.caption} {READING}", overview(self.reports), *verdicts


def overview(reports: Sequence[Report], *, brief: bool = False) -> Table:
    """A row for each setting and method."""
    is_judged, is_sweep = any(each._is_judged for each in reports), len(reports) > 1
    labels = ["T", Sweep(reports).rows_name] * is_sweep
    rows = (
        [f"{report.setting['temperature']:g}", str(report.setting["batch_size"])] * is_sweep
        + [named(name, each), *_speeds(each, is_judged, is_narrow=is_sweep)]
        + [f"{each.first_token_seconds:.3f}"] * (not brief)
        for report in reports
        for name, each in report.overall.items()
    )
    figures = [*_SPEEDS, *["accuracy"] * is_judged, *["first token s"] * (not brief)]
    return table([*labels, "method", *figures], rows, labels=len(labels) + 1)


def _listed(values: Iterable[float]) -> str:
    return " and ".join(dict.fromkeys(f"{value:g}" for value in values))


def named(name: str, figures: Figures) -> str:
    return f"{name} ({figures.warmth})" if figures.warmth else name


def _speeds(figures: Figures, is_judged: bool, *, is_narrow: bool = False) -> list[str]:
    accuracy = "" if figures.accuracy is None else f"{figures.accuracy:.1%} of {figures.judged}"
    if figures.cut:
        accuracy = f"{accuracy} ({figures.cut} cut off)".lstrip()
    return [
        f"{figures.tokens_per_second.value if is_narrow else figures.tokens_per_second:.1f}",
        f"{figures.speedup:.2f}",
        f"{figures.acceptance_length:.2f}",
        f"{figures.matched}/{figures.answers}{'' if figures.exact else ' LOSSY'}",
        *[accuracy] * is_judged,
    ]


def _by_depth(figures: Figures) -> dict[str, str]:
    pairs = zip(figures.acceptance_by_depth, figures.offered_by_depth, strict=False)
    shown = enumerate(itertools.islice(pairs, _DEPTHS_SHOWN), 1)
    return {str(depth): f"{rate:.0%} of {count}" for depth, (rate, count) in shown}


def _by_position(figures: Figures) -> dict[str, str]:
    return {x.name: f"{x.acceptance_length:.2f} ({x.rounds})" for x in figures.by_position}


def _costs(figures: Figures) -> list[str]:
    split, sign = figures.split, "" if figures.split.clocked else "~"
    parts = (split.drafting, split.checking, split.rest)
    return [
        *("" if part is None else f"{sign}{part / split.total:.0%}" for part in parts),
        str(split.clocked),
        f"{figures.first_token_seconds:.3f}",
        f"{figures.compile_seconds:.1f}",
        f"{figures.weight_bytes / 1e9:.2f}",
        f"{figures.cache_bytes / 1e9:.2f}",
    ]


def as_csv(reports: Sequence[Report]) -> str:
    """A row for each setting, category and method. The overall rows have an empty category."""
    is_judged = any(each._is_judged for each in reports)
    rows = [
        {"version": CSV_VERSION, "category": category, "method": name}
        | _cells(figures, is_judged)
        | report.setting
        for report in reports
        for category, group in {"": report.overall, **report.categories}.items()
        for name, figures in group.items()
    ]
    writer = csv.DictWriter(file := io.StringIO(), list(rows[0]))
    writer.writeheader()
    for row in rows:
        texts = {k: for_csv(for_terminal(v)) for k, v in row.items() if isinstance(v, str)}
        writer.writerow(row | texts)
    return file.getvalue()


def _cells(figures: Figures, is_judged: bool) -> dict[str, Any]:
    cells = {k: v for k, v in vars(figures).items() if k not in _NOT_IN_CSV}
    for key in ("tokens_per_second", "speedup", "acceptance_length"):
        interval = cells[key]
        cells |= {key: interval.value, f"{key}_low": interval.low, f"{key}_high": interval.high}
    cells["warmth"] = str(figures.warmth or "")
    cells |= {f"round_{part}": value for part, value in vars(cells.pop("split")).items()}
    cells["acceptance_by_depth"] = [f"{rate:.3f}" for rate in figures.acceptance_by_depth]
    cells["by_position"] = [f"{x.name}:{x.tokens}/{x.rounds}" for x in figures.by_position]
    if is_judged:
        cells |= {key: getattr(figures, key) for key in ("judged", "correct", "accuracy", "cut")}
    return {k: " ".join(map(str, v)) if isinstance(v, list) else v for k, v in cells.items()}
