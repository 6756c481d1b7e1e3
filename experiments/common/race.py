"""Trained methods against plain decoding: chooses each one's setting, and times them in turns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import specdec
from common import tables
from common.experiment import Experiment
from common.training_runs import TrainingRuns
from specdec import training
from specdec.analysis.bench import timing
from specdec.runtime import jobs

PLAIN = "Plain"


@dataclasses.dataclass(frozen=True)
class Method:
    """A drafter with its settings, for the model of that name. `runs` are what it cost."""

    model: str
    drafter: Callable[..., specdec.Drafter | None] = lambda: None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    runs: tuple[str, ...] = ()

    @property
    def setting(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.options.items())


class Race(TrainingRuns):
    """`pairs` has the sets "validation" and "test". `base` names the model to beat."""

    def __init__(
        self,
        experiment: Experiment,
        pairs: Mapping[str, Sequence[training.Pair]],
        same: Callable[[str, str], bool],
        base: str,
    ) -> None:
        self._config = config = experiment.config
        super().__init__(experiment, pairs[config.score_on], config.quantize)
        self._validation, self._same, self._base = pairs["validation"], same, base

    def fastest(self, method: Method, settings: Sequence[Mapping[str, Any]]) -> Method:
        """The method with the setting that decodes the validation prompts fastest."""
        methods = [dataclasses.replace(method, options=dict(options)) for options in settings]
        named, pairs = {m.setting: m for m in methods}, self._validation[: self._config.trials]
        if len(named) == 1:
            return methods[0]

        def speeds() -> dict[str, float]:
            laps = self._laps(named, pairs, 0.0, 1)
            return {name: float(np.divide(*np.sum(_timings(laps[name]), 0))) for name in named}

        found = self._cached(f"{_key(named)} on {len(pairs)}", self._runs(named), speeds)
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

        return self._cached(f"{model}: accuracy", self._trained([model]), score)

    def rows(self, methods: Mapping[str, Method]) -> list[tables.Row]:
        methods, config = {PLAIN: Method(self._base), **methods}, self._config
        key = f"{_key(methods)} on {config.timed} at {config.temperature} and {config.batch}"
        speeds = self._cached(key, self._runs(methods), self._speeds, methods)
        plain_bytes = self._bytes(methods[PLAIN])
        return [
            {"method": name, "setting": method.setting}
            | speeds[name]
            | {
                "accuracy": f"{self.accuracy(method.model):.1%}",
                "training tokens": f"{self.spent('tokens', *method.runs):,.0f}",
                "extra MB": f"{(self._bytes(method) - plain_bytes) / 1e6:.1f}",
            }
            for name, method in methods.items()
        ]

    def _speeds(self, methods: Mapping[str, Method]) -> dict[str, tables.Row]:
        config = self._config
        pairs, hot = self._test[: config.timed], f"at temperature {config.temperature}"
        greedy, sampled = (self._laps(methods, pairs, t, 1) for t in (0.0, config.temperature))
        batched = self._laps(methods, pairs, 0.0, config.batch)

        def row(name: str) -> tables.Row:
            stats = specdec.Stats.pooled([lap.results[0].stats for lap in greedy[name]])
            found: tables.Row = {"acceptance length": stats.tokens_per_round}
            for column, laps in {"speed-up": greedy, hot: sampled}.items():
                ratio = tables.speedup_columns(_timings(laps[name]), _timings(laps[PLAIN]))
                found |= {key.replace("speed-up", column): x for key, x in ratio.items()}
            for column, laps in {"tokens/s": greedy, f"at batch {config.batch}": batched}.items():
                found[column] = round(np.divide(*np.sum(_timings(laps[name]), 0)))
            return found

        return {name: row(name) for name in methods}

    def _laps(
        self,
        methods: Mapping[str, Method],
        pairs: Sequence[training.Pair],
        temperature: float,
        batch: int,
    ) -> dict[str, list[timing.Lap]]:
        """The methods take turns on each batch of prompts."""
        options = {"sampling": specdec.Sampling(temperature), "batch_size": batch, "seed": 0}
        plans = [self._plan(method, pairs, **options) for method in methods.values()]
        races = []
        for batch_jobs in zip(*plans, strict=True):
            for job in () if races else batch_jobs:
                job.warm_up()
            races.append(timing.race(dict(zip(methods, batch_jobs, strict=True))))
        return {name: [race[name] for race in races] for name in methods}

    def _plan(self, method: Method, pairs: Sequence[training.Pair], **options: Any) -> Any:
        options |= {"drafter": method.drafter(**method.options), "max_new_tokens": self._budget}
        return jobs.plan(self.load(method.model), [pair.prompt for pair in pairs], **options)

    def _bytes(self, method: Method) -> int:
        """The weights, and the state of one decode."""
        job = next(self._plan(method, self._test[:1]))
        return timing.weight_bytes(job.decoder) + job.nbytes

    def _runs(self, methods: Mapping[str, Method]) -> list[str]:
        return self._trained([name for m in methods.values() for name in (m.model, *m.runs)])

    def _trained(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.source(name) != name]


def _timings(laps: Sequence[timing.Lap]) -> list[tuple[int, float]]:
    return [(lap.tokens, lap.decode_seconds) for lap in laps]


def _key(methods: Mapping[str, Method]) -> str:
    return "; ".join(f"{name}: {m.model} {m.runs} {m.setting}" for name, m in methods.items())
