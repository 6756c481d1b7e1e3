"""Trains methods in an experiment's folder, chooses each one's setting, and benchmarks them."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import specdec
from common import tables
from common.experiment import Experiment
from specdec import analysis, drafters, training
from specdec.analysis.bench.figures import PLAIN, Figures
from specdec.checkpoints.saved import read_manifest
from specdec.cli.train import ProgressLines
from specdec.io.files import read_json
from specdec.storage.atomic import write_json

SCORES_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Method:
    """A drafter with its settings, for the model of that name. `runs` are what it cost."""

    model: str
    drafter: Callable[..., specdec.Drafter] = drafters.Plain
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    runs: tuple[str, ...] = ()

    @property
    def setting(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.options.items())


class Race:
    """`pairs` has the sets "validation" and "test". `base` names the model to beat."""

    def __init__(
        self,
        experiment: Experiment,
        pairs: Mapping[str, Sequence[training.Pair]],
        same: Callable[[str, str], bool],
        base: str,
    ) -> None:
        self.experiment, self.out = experiment, experiment.out
        self._config, self._budget = experiment.config, experiment.config.max_new_tokens
        self._validation, self._test = pairs["validation"], pairs[self._config.score_on]
        self._same, self._base, quantize = same, base, self._config.quantize
        self.load = functools.cache(lambda name: specdec.load(self.source(name), quantize=quantize))

    def source(self, name: str) -> str:
        """The folder of the run of that name. Any other name is a checkpoint's."""
        return str(self.out / name) if (self.out / name).is_dir() else name

    def trainable(self, name: str) -> Any:
        return specdec.load(self.source(name), native=False, dtype="float32")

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
        self,
        before: str,
        examples: Sequence[training.Example],
        rounds: Sequence[Mapping[str, Any]],
        kind: Any,
    ) -> None:
        """Rounds of tuning, each on the next prompts.

        Tuning changes a model's draft tokens, so each round learns from the Jacobi states of the
        previous round's model.
        """
        for each in rounds:
            name, count = each["name"], each["prompts"]
            prompts, examples = examples[:count], examples[count:]
            found = self.collect(f"{name}-trajectories", before, prompts, **each["collect"])
            objective = kind(self.trainable(before), **each["options"])
            self.experiment.train(name, objective, found, **each["trainer"])
            before = name

    def fastest(self, method: Method, settings: Sequence[Mapping[str, Any]]) -> Method:
        """The method with the setting that decodes the validation prompts fastest."""
        methods = [dataclasses.replace(method, options=dict(options)) for options in settings]
        named, pairs = {m.setting: m for m in methods}, self._validation[: self._config.trials]
        if len(named) == 1:
            return methods[0]

        def speeds() -> dict[str, float]:
            figures = self._benchmark(named, pairs)
            return {name: figures[name].tokens_per_second.value for name in named}

        found = self._cached(f"{_key(named)} on {len(pairs)}", methods, speeds)
        print(", ".join(f"{name}: {speed:.0f} tokens/s" for name, speed in found.items()))
        return named[max(found, key=found.get)]

    def accuracy(self, model: str) -> float:
        def score() -> float:
            prompts, limit = [pair.prompt for pair in self._test], self._budget
            results = specdec.generate(
                self.load(model), prompts, max_new_tokens=limit, batch_size=self._config.batch
            )
            pairs = zip(results, self._test, strict=True)
            return float(np.mean([self._same(result.text, pair.answer) for result, pair in pairs]))

        return self._cached(f"{model}: accuracy", [Method(model)], score)

    def rows(self, methods: Mapping[str, Method]) -> list[tables.Row]:
        config, shown = self._config, {PLAIN: Method(self._base), **methods}
        key = f"{_key(shown)} on {config.timed} at {config.temperature} and {config.batch}"
        speeds = self._cached(key, shown.values(), self._speeds, methods)
        rows = []
        for name, method in shown.items():
            spent = sum(training.read_metrics(self.out / run)[-1]["tokens"] for run in method.runs)
            rows.append(
                {"method": name, "setting": method.setting}
                | speeds[name]
                | {"accuracy": f"{self.accuracy(method.model):.1%}"}
                | {"training tokens": f"{spent:,.0f}"}
            )
        return rows

    def _speeds(self, methods: Mapping[str, Method]) -> dict[str, tables.Row]:
        config, pairs = self._config, self._test[: self._config.timed]
        greedy = self._benchmark(methods, pairs)
        sampled = self._benchmark(methods, pairs, sampling=specdec.Sampling(config.temperature))
        batched = self._benchmark(methods, pairs, batch_size=config.batch)
        sizes = {name: found.weight_bytes + found.cache_bytes for name, found in greedy.items()}
        hot = f"at temperature {config.temperature}"
        return {
            name: {
                **tables.speed_columns(found),
                **tables.interval_columns(hot, sampled[name].speedup),
                "tokens/s": round(found.tokens_per_second.value),
                f"at batch {config.batch}": round(batched[name].tokens_per_second.value),
                "extra MB": f"{(sizes[name] - sizes[PLAIN]) / 1e6:.1f}",
            }
            for name, found in greedy.items()
        }

    def _benchmark(
        self, methods: Mapping[str, Method], pairs: Sequence[training.Pair], **options: Any
    ) -> Mapping[str, Figures]:
        contestants = {
            name: analysis.Contestant(each.drafter(**each.options), target=self.load(each.model))
            for name, each in methods.items()
        }
        base, prompts = self.load(self._base), [pair.prompt for pair in pairs]
        options["max_new_tokens"] = self._budget
        return analysis.benchmark(base, contestants, prompts, **options).overall

    def _cached(self, key: str, methods: Iterable[Method], work: Any, *arguments: Any) -> Any:
        """Worked out once for these test prompts and the training runs behind `methods`."""
        names = [name for method in methods for name in (method.model, *method.runs)]
        runs = [name for name in names if self.source(name) != name]
        basis = (self._test, self._budget, [read_manifest(self.out / name) for name in runs])
        key += f" [{hashlib.sha256(repr(basis).encode()).hexdigest()[:8]}]"
        path = self.out / "scores.json"
        if read_json(path).get("version", SCORES_VERSION) != SCORES_VERSION:
            raise specdec.SpecdecError(f"{path} has another version. Delete it to score again.")
        if key not in read_json(path):
            value = work(*arguments)
            write_json(path, {"version": SCORES_VERSION} | read_json(path) | {key: value})
        return read_json(path)[key]


def _key(methods: Mapping[str, Method]) -> str:
    return "; ".join(f"{name}: {m.model} {m.runs} {m.setting}" for name, m in methods.items())
