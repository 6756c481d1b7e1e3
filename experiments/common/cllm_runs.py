"""Scores the speed and the quality of Consistency LLMs, as the tables of their ablations."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import specdec
from common import figures, tables
from common.experiment import Experiment
from common.training_runs import TrainingRuns
from specdec import clock, training
from specdec.analysis import quality
from specdec.analysis.bench import intervals, timing
from specdec.decoding.statistics import Stats
from specdec.methods.registry import describe
from specdec.runtime import jobs

_SPEEDUPS = ("speedup", "program_speedup", "call_speedup")
_QUALITY = ("exact_match", "perplexity", "repetitive", "distinct")
# By its key in scores.json, the heading and the format of each column.
_COLUMNS = {
    "tokens_per_pass": ("Acceptance length", "{:.2f}"),
    "speedup": ("Speed-up (95%)", "{}"),
    "program_speedup": ("With prefill", "{}"),
    "call_speedup": ("Whole calls", "{}"),
    "cost": ("Tokens trained", "{:.0%}"),
    "exact_match": ("Exact match", "{:.1%}"),
    "perplexity": ("Perplexity", "{:.3f}"),
    "repetitive": ("Repetitive", "{:.1%}"),
    "distinct": ("Distinct-2", "{:.3f}"),
    "fast_forwarded": ("Fast-forwarded per pass", "{:.2f}"),
    "stationary": ("Stationary per pass", "{:.2f}"),
    "extra_parameters": ("Extra weights", "{:,}"),
    "extra_megabytes": ("Extra MB", "{:.2f}"),
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A model's folder, and how it decodes. `runs` are the training runs that it cost."""

    model: str
    drafter: specdec.Drafter | None = None
    temperature: float = 0.0
    extra_parameters: int = 0
    runs: tuple[str, ...] = ()


class CllmRuns(TrainingRuns):
    """Shows the scores as tables."""

    def __init__(self, experiment: Experiment, test: Sequence[training.Pair]) -> None:
        super().__init__(experiment, test)
        self._timed = experiment.config.timed
        self._compiled: set[Any] = set()
        self._shown: list[tuple[str, list[str], dict[str, dict[str, Any]]]] = []

    def write_test(self) -> None:
        lines = (json.dumps({"prompt": p.prompt, "answer": p.answer}) + "\n" for p in self._test)
        (self.out / "test.jsonl").write_text("".join(lines), "utf-8")

    def show(
        self,
        title: str,
        entries: Mapping[str, Entry],
        baseline: str | None = None,
        also: Iterable[str] = (),
    ) -> dict[str, dict[str, Any]]:
        """Prints a table. Speed-ups are over the `baseline` model's plain decoding, if named."""
        rows = {
            label: self._cached(_key(entry), [entry.model, *entry.runs], self._score, entry)
            for label, entry in entries.items()
        }
        names = ["tokens_per_pass", *also, *_QUALITY]
        if "cost" in names:
            for label, entry in entries.items():
                tokens = self.spent("tokens", *entry.runs)
                rows[label]["cost"] = tokens / self.spent("tokens", baseline)
        if baseline and self._timed:
            names[1:1] = _SPEEDUPS
            key = "; ".join([f"{self._timed} timed", *map(_key, entries.values())])
            used = [baseline, *(name for e in entries.values() for name in (e.model, *e.runs))]
            speedups = self._cached(key, used, self._speedups, list(entries.values()), baseline)
            rows = {label: rows[label] | speedups[_key(entry)] for label, entry in entries.items()}
        print(_markdown(title, names, rows), flush=True)
        self._shown.append((title, names, rows))
        return rows

    def write_report(self) -> None:
        """All tables shown so far, as `tables.md` and `figure.png`."""
        sections = (_markdown(*table) for table in self._shown)
        self.experiment.write_text("tables.md", "\n".join(sections))
        shown = {title: rows for title, _, rows in self._shown}
        self.experiment.write_figure("figure.png", figures.cllm_bars(shown))

    def _examples(self, model: str) -> list[training.Example]:
        return training.encode_pairs(self.load(model), self._test)

    def _options(self, entry: Entry) -> dict[str, Any]:
        sampling = specdec.Sampling(temperature=entry.temperature)
        return {"drafter": entry.drafter, "sampling": sampling, "max_new_tokens": self._budget}

    def _score(self, entry: Entry) -> dict[str, Any]:
        model, examples = self.load(entry.model), self._examples(entry.model)
        prompts = [example.prompt for example in examples]
        results = specdec.generate(model, prompts, seed=0, **self._options(entry))
        passes = sum(result.stats.rounds for result in results)
        plain, own = (
            next(jobs.plan(model, prompts[:1], **self._options(each))).nbytes
            for each in (Entry(entry.model), entry)
        )
        counts = {
            name: sum(result.stats.drafter.get(name, 0) for result in results) / passes
            for name in ("fast_forwarded", "stationary")
        }
        sound = Stats.pooled([r.stats for r in results if not quality.is_repetitive(r.tokens)])
        return counts | {
            "without_loops": sound.tokens_per_round or 0.0,
            "tokens_per_pass": sum(len(result.tokens) for result in results) / passes,
            "exact_match": float(np.mean(quality.matches(model, results, examples))),
            "perplexity": self._cached(
                f"{entry.model}: perplexity", [entry.model], quality.perplexity, model, examples
            ),
            "repetitive": float(np.mean([quality.is_repetitive(r.tokens) for r in results])),
            "distinct": quality.distinct([result.tokens for result in results]),
            "extra_parameters": entry.extra_parameters,
            "extra_megabytes": (timing.weight_bytes(entry.drafter) + own - plain) / 1e6,
            "answers": [result.text for result in results],
        }

    def _speedups(self, entries: Sequence[Entry], baseline: str) -> dict[str, dict[str, Any]]:
        """Speeds at batch 1, taking turns on each prompt.

        `speedup` times decoding, as `specdec bench` does. `program_speedup` adds prefill, and
        `call_speedup` times `generate`, which also checks the input and converts text.
        """
        chosen = self._test[:: max(1, len(self._test) // self._timed)][: self._timed]
        plain = {_key(e): Entry(baseline, temperature=e.temperature) for e in entries}
        runners = {_key(entry): entry for entry in (*plain.values(), *entries)}
        timings: dict[str, list[list[float]]] = {key: [] for key in runners}
        for seed, pair in enumerate(chosen):
            for key, entry in runners.items():
                timings[key].append(self._time(entry, pair.prompt, seed))

        def ratios(key: str) -> dict[str, Any]:
            ours, theirs = np.array(timings[key]), np.array(timings[_key(plain[key])])
            found = {"totals": ours.sum(0).tolist(), "plain totals": theirs.sum(0).tolist()}
            for column, name in enumerate(_SPEEDUPS, 1):
                samples = np.hstack([ours[:, [0, column]], theirs[:, [0, column]]])
                ratio = intervals.of_totals(samples, lambda n, t, m, u: n / t / (m / u))
                found[name] = f"{ratio if name == 'speedup' else ratio.value:.2f}"
            return found

        return {key: ratios(key) for key in plain}

    def _time(self, entry: Entry, prompt: str, seed: int) -> list[float]:
        """The answer's tokens, and the seconds behind each of `_SPEEDUPS`."""
        model, options = self.load(entry.model), self._options(entry) | {"seed": seed}
        job = next(jobs.plan(model, [prompt], **options))
        if (shape := (_key(entry), job.form)) not in self._compiled:
            self._compiled.add(shape)
            job.warm_up()
        prefill = clock.timed(job.start)[1]
        watch = clock.Stopwatch()
        while not job.finished:
            job.advance(self._budget)
        decoding = watch.seconds
        result, call = clock.timed(lambda: specdec.generate(model, prompt, **options))
        return [len(result.tokens), decoding, prefill + decoding, call]


def _markdown(title: str, names: Sequence[str], rows: Mapping[str, tables.Row]) -> str:
    columns = {name: _COLUMNS[name] for name in names}
    cells = [
        {"": label} | {heading: form.format(row[name]) for name, (heading, form) in columns.items()}
        for label, row in rows.items()
    ]
    return f"## {title}\n\n{tables.markdown(cells)}"


def _key(entry: Entry) -> str:
    drafter = re.sub(r"[^(]*/", "", describe(entry.drafter)) if entry.drafter else "plain"
    return f"{entry.model}, {drafter}, temperature {entry.temperature}"
