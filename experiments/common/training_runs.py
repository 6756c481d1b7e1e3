"""Training runs in an experiment's folder, and scores that are worked out once for them."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import specdec
from common.experiment import Experiment
from specdec import training
from specdec.checkpoints.saved import read_manifest
from specdec.cli.train import ProgressLines
from specdec.io.files import read_json
from specdec.storage.atomic import write_json

SCORES_VERSION = 1


class TrainingRuns:
    """Finished work is read back. Models decode with `quantize`, and are scored on `test`."""

    def __init__(
        self, experiment: Experiment, test: Sequence[training.Pair], quantize: str | None = None
    ) -> None:
        self.experiment, self.out, self._test = experiment, experiment.out, test
        self._budget = experiment.config.max_new_tokens
        self.load = functools.cache(lambda name: specdec.load(self.source(name), quantize=quantize))

    def source(self, name: str) -> str:
        """The folder of the run of that name. Any other name is a checkpoint's."""
        return str(self.out / name) if (self.out / name).is_dir() else name

    def trainable(self, name: str) -> Any:
        return specdec.load(self.source(name), native=False, dtype="float32")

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
        self,
        before: str,
        examples: Sequence[training.Example],
        rounds: Sequence[Mapping[str, Any]],
        kind: Any = training.Consistency,
    ) -> list[list[training.Trajectory]]:
        """Rounds of tuning, each on the next prompts. Returns their trajectories.

        Tuning changes a model's draft tokens, so each round learns from the Jacobi states of the
        previous round's model.
        """
        found = []
        for each in rounds:
            name, count = each["name"], each["prompts"]
            prompts, examples = examples[:count], examples[count:]
            found.append(self.collect(f"{name}-trajectories", before, prompts, **each["collect"]))
            objective = kind(self.trainable(before), **each["options"])
            self.experiment.train(name, objective, found[-1], **each["trainer"])
            before = name
        return found

    def _cached(self, key: str, runs: Sequence[str], work: Any, *arguments: Any) -> Any:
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
