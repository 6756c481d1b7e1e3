"""What the CLLM experiments share: speed and quality side by side, kept in a folder."""

import dataclasses
import functools
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import specdec
from specdec import jobs, methods, training
from specdec.analysis import intervals, quality, tables, timing
from specdec.cli.train import ProgressLines
from specdec.io.export import write_json
from specdec.io.files import read_json

SCORES_VERSION = 1
_COLUMNS = {
    "tokens_per_pass": ("Tokens a pass", "{:.2f}"),
    "speedup": ("Speed-up (95%)", "{}"),
    "exact_match": ("Exact match", "{:.1%}"),
    "perplexity": ("Perplexity", "{:.3f}"),
    "repetitive": ("Loops", "{:.1%}"),
    "distinct": ("Distinct pairs", "{:.3f}"),
    "fast_forwarded": ("Fast-forwarded a pass", "{:.2f}"),
    "stationary": ("Stationary a pass", "{:.2f}"),
    "extra_parameters": ("Extra weights", "{:,}"),
    "extra_megabytes": ("Extra MB", "{:.2f}"),
}
_QUALITY = ("exact_match", "perplexity", "repetitive", "distinct")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A model's folder, and how it decodes."""

    model: str
    drafter: specdec.Drafter | None = None
    temperature: float = 0.0
    extra_parameters: int = 0


class Scoreboard:
    """Trains into, and scores from, the folders under `out`. Finished work is read back."""

    def __init__(
        self, out: Path, test: Sequence[training.Pair], max_new_tokens: int, timed: int
    ) -> None:
        self.out, self._test, self._budget, self._timed = out, test, max_new_tokens, timed
        self.load = functools.cache(lambda name: specdec.load(out / name))
        self._compiled: set[Any] = set()

    def trainable(self, name: str) -> Any:
        return specdec.load(self.out / name, native=False, dtype="float32")

    def train(
        self,
        name: str,
        objective: training.Objective,
        examples: Sequence[training.Example],
        settings: training.Settings,
    ) -> dict[str, float]:
        """Returns the run's totals."""
        progress = ProgressLines(f"{name}: step")
        folder = training.train(objective, examples, self.out / name, settings, progress=progress)
        return training.read_metrics(folder)[-1]

    def collect(
        self, name: str, model: str, examples: Sequence[training.Example], **options: Any
    ) -> list[training.Trajectory]:
        found = training.collect(
            self.load(model),
            examples,
            self.out / name,
            max_new_tokens=self._budget,
            progress=ProgressLines(f"{name}: prompt"),
            **options,
        )
        print(f"{name}: kept {len(found):,} of {len(examples):,} answers.", flush=True)
        return found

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
        rows = {label: self._kept(_key(e), self._score, e) for label, e in entries.items()}
        names = ["tokens_per_pass", *also, *_QUALITY]
        if baseline and self._timed:
            names.insert(1, "speedup")
            race = self._kept(f"{title}, {self._timed} timed", self._race, entries, baseline)
            rows = {label: row | {"speedup": race[label]} for label, row in rows.items()}
        cells = [
            [label, *(_COLUMNS[name][1].format(row[name]) for name in names)]
            for label, row in rows.items()
        ]
        grid = tables.table(["", *(_COLUMNS[name][0] for name in names)], cells)
        print(tables.render(title, grid), end="\n\n", flush=True)
        return rows

    def _kept(self, key: str, work: Any, *arguments: Any) -> Any:
        path = self.out / "scores.json"
        if read_json(path).get("version", SCORES_VERSION) != SCORES_VERSION:
            raise specdec.SpecdecError(f"{path} has another version. Delete it to score again.")
        if key not in read_json(path):
            value = work(*arguments)
            write_json(path, {"version": SCORES_VERSION} | read_json(path) | {key: value})
        return read_json(path)[key]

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
            timing.state_bytes(next(jobs.plan(model, prompts[:1], **self._options(each))))
            for each in (Entry(entry.model), entry)
        )
        counts = {
            name: sum(result.stats.drafter.get(name, 0) for result in results) / passes
            for name in ("fast_forwarded", "stationary")
        }
        return counts | {
            "tokens_per_pass": sum(len(result.tokens) for result in results) / passes,
            "exact_match": float(np.mean(quality.matches(model, results, examples))),
            "perplexity": self._kept(
                f"{entry.model}: perplexity", quality.perplexity, model, examples
            ),
            "repetitive": float(np.mean([quality.is_repetitive(r.tokens) for r in results])),
            "distinct": quality.distinct([result.tokens for result in results]),
            "extra_parameters": entry.extra_parameters,
            "extra_megabytes": (timing.weight_bytes(entry.drafter) + own - plain) / 1e6,
            "answers": [result.text for result in results],
        }

    def _race(self, entries: Mapping[str, Entry], baseline: str) -> dict[str, str]:
        """Tokens a second of whole `generate` calls at batch 1, taking turns on each prompt."""
        chosen = self._test[:: max(1, len(self._test) // self._timed)][: self._timed]
        plain = {_key(e): Entry(baseline, temperature=e.temperature) for e in entries.values()}
        runners = {_key(entry): entry for entry in (*plain.values(), *entries.values())}
        laps: dict[str, list[tuple[int, float]]] = {key: [] for key in runners}
        for seed, pair in enumerate(chosen):
            for key, entry in runners.items():
                model, options = self.load(entry.model), self._options(entry) | {"seed": seed}
                job = next(jobs.plan(model, [pair.prompt], **options))
                if (shape := (key, job.request.prompts.tokens.shape)) not in self._compiled:
                    self._compiled.add(shape)
                    job.run()
                began = time.perf_counter()
                result = specdec.generate(model, pair.prompt, **options)
                laps[key].append((len(result.tokens), time.perf_counter() - began))

        def speedup(key: str) -> str:
            samples = np.hstack([laps[key], laps[_key(plain[key])]])
            return f"{intervals.of_totals(samples, lambda n, t, m, u: n / t / (m / u)):.2f}"

        rates = {key: np.divide(*np.sum(lap, 0)) for key, lap in laps.items()}
        return {label: speedup(_key(e)) for label, e in entries.items()} | {
            "tokens a second": rates
        }


def _key(entry: Entry) -> str:
    drafter = re.sub(r"[^(]*/", "", methods.describe(entry.drafter)) if entry.drafter else "plain"
    return f"{entry.model}, {drafter}, temperature {entry.temperature}"
