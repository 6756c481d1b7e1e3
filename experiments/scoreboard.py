"""What the CLLM experiments share: speed and quality side by side, kept in a folder."""

import dataclasses
import functools
import hashlib
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import score_tables
from absl import app, flags, logging
from ml_collections import ConfigDict, config_flags

import specdec
from specdec import training
from specdec.analysis import quality
from specdec.analysis.bench import intervals, timing
from specdec.cli.train import ProgressLines
from specdec.decoding import loop
from specdec.decoding.statistics import Stats
from specdec.io.export import write_json
from specdec.io.files import read_json
from specdec.io.saved import read_manifest
from specdec.runtime import scheduling

SCORES_VERSION = 1
_SPEEDUPS = ("speedup", "program_speedup", "call_speedup")
_QUALITY = ("exact_match", "perplexity", "repetitive", "distinct")


@dataclasses.dataclass(frozen=True)
class Entry:
    """A model's folder, and how it decodes. `runs` are the training runs that it cost."""

    model: str
    drafter: specdec.Drafter | None = None
    temperature: float = 0.0
    extra_parameters: int = 0
    runs: tuple[str, ...] = ()


def launch(run: Callable[[ConfigDict, Path], None], config_name: str) -> None:
    """Calls `run` with the config and the folder that the command line names."""
    default = Path(__file__).resolve().parents[1] / "configs" / config_name
    config = config_flags.DEFINE_config_file("config", str(default), "The settings.")
    out = flags.DEFINE_string("out", None, "Gets all runs. The same one resumes.", required=True)
    quick = flags.DEFINE_bool("quick", False, "Only check that it runs, at the config's `quick`.")

    def main(_: list[str]) -> None:
        logging.set_verbosity(logging.WARNING)
        specdec.cache_compilations()
        if quick.value:
            config.value.update(config.value.quick)
        try:
            run(config.value, Path(out.value).expanduser())
        except specdec.SpecdecError as error:
            sys.exit(str(error))

    app.run(main)


class Scoreboard:
    """Trains into, and scores from, the folders under `out`. Finished work is read back."""

    def __init__(
        self, out: Path, test: Sequence[training.Pair], max_new_tokens: int, timed: int
    ) -> None:
        self.out, self._test, self._budget, self._timed = out, test, max_new_tokens, timed
        self.load = functools.cache(lambda name: specdec.load(out / name))
        self._compiled: set[Any] = set()
        self._shown: list[tuple[str, list[str], dict[str, dict[str, Any]]]] = []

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
        training.train(objective, examples, self.out / name, settings, progress=progress)
        return training.read_metrics(self.out / name)[-1]

    def spent(self, what: str, *names: str) -> float:
        """The "examples", "tokens" or "cpu_seconds" of some runs together."""
        return sum(training.read_metrics(self.out / name)[-1][what] for name in names)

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

    def tune(
        self, before: str, examples: Sequence[training.Example], rounds: Sequence[Mapping[str, Any]]
    ) -> list[list[training.Trajectory]]:
        """Rounds of consistency tuning, each on the next prompts. Returns their trajectories.

        A tuned model guesses differently, so each round learns from the states that the model of
        the round before meets.
        """
        found = []
        for each in rounds:
            name, count = each["name"], each["prompts"]
            prompts, examples = examples[:count], examples[count:]
            found.append(self.collect(f"{name}-trajectories", before, prompts, **each["collect"]))
            objective = training.Consistency(self.trainable(before), **each["options"])
            self.train(name, objective, found[-1], training.Settings(**each["trainer"]))
            before = name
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
        rows = {
            label: self._kept(_key(entry), [entry.model, *entry.runs], self._score, entry)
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
            race = self._kept(key, used, self._race, list(entries.values()), baseline)
            rows = {label: rows[label] | race[_key(entry)] for label, entry in entries.items()}
        print(score_tables.markdown(title, names, rows), flush=True)
        self._shown.append((title, names, rows))
        return rows

    def write_report(self) -> None:
        """All tables shown so far, as `tables.md` and `figure.png`."""
        sections = (score_tables.markdown(*table) for table in self._shown)
        (self.out / "tables.md").write_text("\n".join(sections), "utf-8")
        score_tables.plot({title: rows for title, _, rows in self._shown}, self.out / "figure.png")

    def _kept(self, key: str, runs: Sequence[str], work: Any, *arguments: Any) -> Any:
        """Worked out once for these test prompts and these training `runs`."""
        basis = (self._test, self._budget, [read_manifest(self.out / name) for name in runs])
        key += f" [{hashlib.sha256(repr(basis).encode()).hexdigest()[:8]}]"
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
            timing.state_bytes(next(scheduling.plan(model, prompts[:1], **self._options(each))))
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
            "perplexity": self._kept(
                f"{entry.model}: perplexity", [entry.model], quality.perplexity, model, examples
            ),
            "repetitive": float(np.mean([quality.is_repetitive(r.tokens) for r in results])),
            "distinct": quality.distinct([result.tokens for result in results]),
            "extra_parameters": entry.extra_parameters,
            "extra_megabytes": (timing.weight_bytes(entry.drafter) + own - plain) / 1e6,
            "answers": [result.text for result in results],
        }

    def _race(self, entries: Sequence[Entry], baseline: str) -> dict[str, dict[str, Any]]:
        """Speeds at batch 1, taking turns on each prompt.

        `speedup` times decoding, as `specdec bench` does. `program_speedup` adds prefill, and
        `call_speedup` times `generate`, which also checks the input and converts text.
        """
        chosen = self._test[:: max(1, len(self._test) // self._timed)][: self._timed]
        plain = {_key(e): Entry(baseline, temperature=e.temperature) for e in entries}
        runners = {_key(entry): entry for entry in (*plain.values(), *entries)}
        laps: dict[str, list[list[float]]] = {key: [] for key in runners}
        for seed, pair in enumerate(chosen):
            for key, entry in runners.items():
                laps[key].append(self._lap(entry, pair.prompt, seed))

        def figures(key: str) -> dict[str, Any]:
            ours, theirs = np.array(laps[key]), np.array(laps[_key(plain[key])])
            found = {"totals": ours.sum(0).tolist(), "plain totals": theirs.sum(0).tolist()}
            for clock, name in enumerate(_SPEEDUPS, 1):
                samples = np.hstack([ours[:, [0, clock]], theirs[:, [0, clock]]])
                ratio = intervals.of_totals(samples, lambda n, t, m, u: n / t / (m / u))
                found[name] = f"{ratio if name == 'speedup' else ratio.value:.2f}"
            return found

        return {key: figures(key) for key in plain}

    def _lap(self, entry: Entry, prompt: str, seed: int) -> list[float]:
        """The answer's tokens, and the seconds behind each of `_SPEEDUPS`."""
        model, options = self.load(entry.model), self._options(entry) | {"seed": seed}
        job = next(scheduling.plan(model, [prompt], **options))
        state = jax.block_until_ready(loop.start(job.decoder, job.request))
        _, decoding = _clocked(lambda: loop.advance(job.decoder, state, self._budget))
        _, program = _clocked(lambda: loop.run(job.decoder, job.request))
        result, call = _clocked(lambda: specdec.generate(model, prompt, **options))
        if (shape := (_key(entry), job.request.prompts.tokens.shape)) not in self._compiled:
            self._compiled.add(shape)
            return self._lap(entry, prompt, seed)
        return [len(result.tokens), decoding, program, call]


def _clocked(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return jax.block_until_ready(work()), time.perf_counter() - began


def _key(entry: Entry) -> str:
    drafter = re.sub(r"[^(]*/", "", methods.describe(entry.drafter)) if entry.drafter else "plain"
    return f"{entry.model}, {drafter}, temperature {entry.temperature}"
