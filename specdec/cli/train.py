"""specdec train --model=NAME --prompts=FILE --out=FOLDER [--minutes=30]

The model answers your prompts, a head learns from that, and its speed-up is measured on prompts
that it has not seen. With --config=FILE, any objective trains instead. The same command resumes a
run that was stopped.
"""

import datetime
import shlex
import time
from typing import Any

from absl import flags

from specdec import drafters
from specdec.analysis import benchmark
from specdec.checkpoints.loading import load
from specdec.cli import measuring, options
from specdec.contracts import Model
from specdec.decoding.hosts import join_hosts
from specdec.errors import SpecdecError
from specdec.methods.config_files import read_config
from specdec.prompting import inputs
from specdec.training import export_checkpoint, train
from specdec.training.head_run import train_head
from specdec.training.progress import Progress
from specdec.training.recipes import Recipe

_OVERRIDES = {
    "model": "The model to train, or to train heads for.",
    "prompts": "A file of prompts, which the model answers itself.",
    "data": "With --config: a JSON Lines, JSON, CSV or Parquet file of examples.",
    "encoding": options.ENCODING_HELP,
    "out": "The run's folder.",
}
_WITH_CONFIG = ("data", "export", "coordinator", "processes", "process_id")
_WITHOUT_CONFIG = ("minutes", "start", "field", "max_new_tokens", "quantize")
_MEASURED_TOKENS = 128
_SECONDS_BETWEEN_LINES = 10


def define(values: flags.FlagValues) -> None:
    for name, about in _OVERRIDES.items():
        options.define(values, "text", name, about)
    options.define(values, "number", "minutes", "For answering and training together.", 30)
    options.define(values, "text", "start", "An EAGLE-3 head to start from: a hub name or folder.")
    options.define(values, "text", "field", "The key or column that holds the prompts.")
    options.define(values, "integer", "max_new_tokens", "The limit for each answer.", 256)
    options.define(values, "text", "quantize", "The model's weights: int16, int8 or int4.")
    options.define(values, "text", "config", "A JSON or ml_collections file. Flags win.")
    options.define(values, "text", "export", "Do not train: save the last checkpoint here.")
    options.define(values, "text", "coordinator", "For several hosts: auto, or HOST:PORT.")
    options.define(values, "integer", "processes", "With HOST:PORT: how many hosts there are.")
    options.define(values, "integer", "process_id", "With HOST:PORT: this host's number.")


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    flag: dict[str, Any] = values.flag_values_dict()
    has_config = flag["config"] is not None
    for name in _WITHOUT_CONFIG if has_config else _WITH_CONFIG:
        if values[name].present:
            raise SpecdecError(f"--{name} applies only with{'out' * has_config} --config.")
    if not has_config:
        return _train_head(values)
    given = {name: flag[name] for name in _OVERRIDES if values[name].present}
    recipe = Recipe(**read_config(flag["config"], Recipe) | given)
    if values["coordinator"].value is not None:
        join_hosts(flag["coordinator"], flag["processes"], flag["process_id"])
    objective, examples = recipe.prepare(ProgressLines("Answering prompt"))
    arguments_of_run = objective, examples, recipe.out, recipe.settings()
    if values["export"].value is None:
        folder = train(*arguments_of_run, progress=ProgressLines("Step"))
    else:
        folder = export_checkpoint(*arguments_of_run, values["export"].value)
    options.note(f"Saved in {folder}.")


def _train_head(values: flags.FlagValues) -> None:
    flag: dict[str, Any] = values.flag_values_dict()
    if not all(flag[name] for name in ("model", "prompts", "out")):
        raise SpecdecError(
            "Usage: specdec train --model=NAME --prompts=FILE --out=FOLDER, or --config=FILE."
        )
    records = [*options.prompt_records(values)]
    target = load(flag["model"], quantize=flag["quantize"])
    prompts = [
        list(inputs.encode(target, x.first_prompt(), True, f"The prompt at line {x.line}"))
        for x in records
    ]
    settings = {name: flag[name] for name in ("minutes", "max_new_tokens", "start")}
    lines: dict[str, Any] = {
        "answering": ProgressLines("Answer"),
        "stepping": ProgressLines("Step"),
    }
    held_out = train_head(target, prompts, flag["out"], **settings, **lines)
    options.note(f"Saved in {flag['out']}.")
    _measure(target, held_out, flag)


def _measure(target: Model, prompts: list[list[int]], flag: dict[str, Any]) -> None:
    """Says what the head gains on these prompts, and how to use it."""
    with_head = drafters.auto(target, drafters.load(flag["out"], target))
    methods = {"With the head": with_head, "Without it": drafters.auto(target)}
    limit = min(flag["max_new_tokens"], _MEASURED_TOKENS)
    with measuring.progress() as progress:
        found = benchmark(target, methods, prompts, max_new_tokens=limit, progress=progress).overall
    print(f"auto on {len(prompts)} held-out prompts, against plain decoding:")
    for name in methods:
        each = found[name]
        print(
            f"  {name}: speed-up {each.speedup:.2f}, {each.tokens_per_second.value:.1f} tokens/s, "
            f"acceptance length {each.tokens_per_round:.2f}, {each.matched}/{each.answers} matched"
        )
    speedup, without = (found[name].speedup.value for name in methods)
    if speedup <= without:
        print("The head does not pay yet. Give it more --minutes or prompts, with --start=FOLDER.")
    words = {"target": flag["model"], "quantize": flag["quantize"], "draft": flag["out"]}
    given = (f"--{name}={shlex.quote(value)}" for name, value in words.items() if value)
    print(f"Use it with: specdec generate {' '.join(given)} --prompt=TEXT")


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
