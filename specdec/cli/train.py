"""specdec train --config=FILE [--model=NAME --data=FILE --out=FOLDER]

Fine-tunes a model, or trains a drafter for it. The same command resumes a run that was stopped.
"""

import datetime
import time
from typing import Any

from absl import flags

from specdec.cli import options
from specdec.decoding.hosts import join_hosts
from specdec.errors import SpecdecError
from specdec.methods.config_files import read_config
from specdec.training import export_checkpoint, train
from specdec.training.progress import Progress
from specdec.training.recipes import Recipe

_OVERRIDES = {
    "model": "The model to train, or to train heads for.",
    "data": "A JSON Lines, JSON, CSV or Parquet file of examples.",
    "encoding": options.ENCODING_HELP,
    "out": "The run's folder.",
}
_SECONDS_BETWEEN_LINES = 10


def define(values: flags.FlagValues) -> None:
    options.define(values, "text", "config", "A JSON or ml_collections file. Flags win.")
    for name, about in _OVERRIDES.items():
        options.define(values, "text", name, about)
    options.define(values, "text", "export", "Do not train: save the last checkpoint here.")
    options.define(values, "text", "coordinator", "For several hosts: auto, or HOST:PORT.")
    options.define(values, "integer", "processes", "With HOST:PORT: how many hosts there are.")
    options.define(values, "integer", "process_id", "With HOST:PORT: this host's number.")


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    if values["config"].value is None:
        raise SpecdecError("Usage: specdec train --config=FILE. See docs/training.md for its keys.")
    flag: dict[str, Any] = values.flag_values_dict()
    given = {name: flag[name] for name in _OVERRIDES if values[name].present}
    recipe = Recipe(**read_config(values["config"].value, Recipe) | given)
    if values["coordinator"].value is not None:
        join_hosts(flag["coordinator"], flag["processes"], flag["process_id"])
    objective, examples = recipe.prepare(ProgressLines("Answering prompt"))
    arguments_of_run = objective, examples, recipe.out, recipe.settings()
    if values["export"].value is None:
        folder = train(*arguments_of_run, progress=ProgressLines("Step"))
    else:
        folder = export_checkpoint(*arguments_of_run, values["export"].value)
    options.note(f"Saved in {folder}.")


class ProgressLines:
    """Prints a line every few seconds, which suits both a terminal and a log."""

    def __init__(self, label: str) -> None:
        self._label, self._next = label, 0.0

    def __call__(self, progress: Progress) -> None:
        if time.monotonic() < self._next and progress.done < progress.total:
            return
        self._next = time.monotonic() + _SECONDS_BETWEEN_LINES
        parts = [f"{self._label} {progress.done:,} of {progress.total:,}"]
        if "loss" in progress.metrics:
            parts.append(f"loss {progress.metrics['loss']:.4f}")
        if progress.seconds_left is not None:
            parts.append(f"{datetime.timedelta(seconds=round(progress.seconds_left))} left")
        options.note(", ".join(parts))
