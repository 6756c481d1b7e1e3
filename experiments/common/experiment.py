"""What a launcher works with: its config, its models and prompts, and its results folder."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import specdec
from common import acceptance
from specdec import analysis, training
from specdec.analysis.bench.figures import Figures
from specdec.analysis.bench.journal import Journal
from specdec.cli.train import ProgressLines
from specdec.io.prompts import read_prompts
from specdec.models.config import declare_parameters

QUICK_LABEL = "QUICK RUN at tiny sizes: these are not results."

load = functools.cache(specdec.load)


def contestant(options: Mapping[str, Any]) -> analysis.Contestant:
    """The method in the options that a `Setup` gives. A lossy one has a target of its own."""
    drafter = options["drafter"] or specdec.drafters.Plain()
    return analysis.Contestant(drafter, options["verifier"], options.get("target"))


def sample(path: str, count: int, longest: int, only: str = "") -> analysis.Workload:
    """Up to `count` first turns of at most `longest` characters, from `only` a category."""
    fitting = [
        record
        for record in read_prompts(path)
        if len(str(record.first_prompt())) <= longest and only in ("", record.category)
    ]
    if not fitting:
        kind = f"{only} prompt".lstrip()
        raise specdec.SpecdecError(f"{path} has no {kind} of at most {longest} characters.")
    return analysis.Workload(fitting, limit=count, turns=1)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """One run of a launcher, with the values of `--config`, `--out` and `--quick`."""

    config: ConfigDict
    out: Path
    quick: bool

    @property
    def settings(self) -> dict[str, Any]:
        """The config as JSON values."""
        return json.loads(self.config.to_json())

    def model(self, role: str) -> Any:
        """Loads the config's entry `role`, which is a checkpoint and its quantization."""
        name, quantize = self.config[role]
        return load(name, quantize=quantize)

    def label(self, role: str) -> str:
        name, quantize = self.config[role]
        return " ".join(filter(None, [Path(name).name.removesuffix("-Instruct"), quantize]))

    def parameters(self, role: str) -> int:
        declared = declare_parameters(self.model(role).config)
        return sum(parameter.size for parameter in jax.tree.leaves(declared))

    def prompt_file(self, source: str = "prompts") -> str:
        if not self.config[source]:
            raise specdec.SpecdecError(f"Pass a prompt file as --config.{source}=FILE, or --quick.")
        return self.config[source]

    def texts(self) -> set[str]:
        """The first turn of every prompt."""
        return {str(record.first_prompt()) for record in read_prompts(self.prompt_file())}

    def prompts(self, count: int, longest: int, source: str = "prompts", only: str = "") -> list:
        """A `sample` of exactly `count`, from the file that the config's entry `source` names."""
        found = sample(self.prompt_file(source), count, longest, only)
        if len(found) < count:
            raise specdec.SpecdecError(
                f"{self.config[source]} has {len(found)} {only or 'fitting'} prompts of at most "
                f"{longest} characters, and {count} are needed."
            )
        return [question.prompt for question in found]

    @property
    def short_prompts(self) -> list:
        return self.prompts(self.config.count, self.config.longest)

    def benchmark(
        self, methods: Mapping[str, Any], prompts: list, target: str = "target", **options: Any
    ) -> dict[str, Figures]:
        """One interleaved run against plain decoding, whose own figures are left out."""
        options.setdefault("max_new_tokens", self.config.max_new_tokens)
        overall = analysis.benchmark(self.model(target), methods, prompts, **options).overall
        return {name: overall[name] for name in methods}

    def answers(self, prompts: list, sampling: specdec.Sampling, **options: Any) -> list:
        settings = {"max_new_tokens": self.config.max_new_tokens, "seed": 0} | options
        return specdec.generate(self.model("target"), prompts, sampling=sampling, **settings)

    def distributions(self, role: str, answers: list, sampling: specdec.Sampling) -> np.ndarray:
        """The model's next-token distribution at every position of the answers."""
        model = self.model(role)
        return np.concatenate([acceptance.distributions(model, each, sampling) for each in answers])

    def cached(self, name: str, keys: Iterable[str], work: Callable[[], Any]) -> Any:
        """The JSON result of `work`, which runs once for these entries of the config."""
        settings = {key: self.settings[key] for key in keys}
        with Journal(self.out / "kept" / f"{name}.jsonl", settings) as journal:
            if not any(journal):
                journal.append({"value": work()})
            return next(iter(journal))["value"]

    def train(
        self, name: str, objective: training.Objective, examples: Any, **settings: Any
    ) -> str:
        """The folder of a training run, which is resumed or only read if it has begun before."""
        folder, progress = self.out / name, ProgressLines(f"{name}: step")
        return str(
            training.train(
                objective, examples, folder, training.Settings(**settings), progress=progress
            )
        )

    def write_text(self, name: str, text: str) -> None:
        label = f"{QUICK_LABEL}\n\n" if self.quick else ""
        (self.out / name).write_text(label + text, "utf-8")

    def write_figure(self, name: str, figure: Figure) -> None:
        if self.quick:
            figure.suptitle(f"{QUICK_LABEL}\n{figure.get_suptitle()}".strip(), color="firebrick")
        figure.savefig(self.out / name, dpi=90, metadata={"Title": figure.get_suptitle()})
