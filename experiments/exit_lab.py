"""What the experiments on early exit share."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from absl import flags
from lab import Lab

from specdec import training
from specdec.analysis.bench.journal import Journal
from specdec.cli.train import ProgressLines


def out(*names: str) -> Path:
    return Path(flags.FLAGS.out, *names)


def kept(lab: Lab, name: str, keys: Iterable[str], work: Callable[[], Any]) -> Any:
    """The JSON result of `work`, which runs once for these entries of the config."""
    config = json.loads(lab.config.to_json())
    with Journal(out("kept", f"{name}.jsonl"), {key: config[key] for key in keys}) as journal:
        if not list(journal):
            journal.append({"value": work()})
        return next(iter(journal))["value"]


def train(name: str, objective: training.Objective, examples: Any, **settings: Any) -> str:
    """The folder of a run, which is resumed or only read if it has begun before."""
    progress = ProgressLines(f"{name}: step")
    return str(
        training.train(
            objective, examples, out(name), training.Settings(**settings), progress=progress
        )
    )
