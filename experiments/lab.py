"""The models, prompts and measurements that the reproductions share."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

import specdec
from specdec import analysis
from specdec.analysis import acceptance
from specdec.analysis.bench.report import Figures
from specdec.io.prompts import read_prompts
from specdec.models.config import declare_parameters

load = functools.cache(specdec.load)


class Lab:
    def __init__(self, config: ConfigDict) -> None:
        self.config = config

    def model(self, role: str) -> Any:
        """The config's entry of that name: a checkpoint and its quantization."""
        name, quantize = self.config[role]
        return load(name, quantize=quantize)

    def label(self, role: str) -> str:
        name, quantize = self.config[role]
        return " ".join(filter(None, [Path(name).name.removesuffix("-Instruct"), quantize]))

    def parameters(self, role: str) -> int:
        declared = declare_parameters(self.model(role).config)
        return sum(parameter.size for parameter in jax.tree.leaves(declared))

    def records(self, source: str = "prompts") -> list[Any]:
        if not self.config[source]:
            raise specdec.SpecdecError(f"Pass a prompt file as --config.{source}=FILE, or --quick.")
        return list(read_prompts(self.config[source]))

    def prompts(self, count: int, longest: int, source: str = "prompts", only: str = "") -> list:
        """A fixed sample of first turns of at most `longest` characters, from `only` a category."""
        fitting = [
            record
            for record in self.records(source)
            if len(str(record.first_prompt())) <= longest and only in ("", record.category)
        ]
        if len(fitting) < count:
            raise specdec.SpecdecError(
                f"{self.config[source]} has {len(fitting)} {only or 'fitting'} prompts of at most "
                f"{longest} characters, and {count} are needed."
            )
        return [question.prompt for question in analysis.Workload(fitting, limit=count, turns=1)]

    @property
    def short_prompts(self) -> list:
        return self.prompts(self.config.count, self.config.longest)

    def race(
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
        """The model's, at every token of the answers."""
        model = self.model(role)
        return np.concatenate([acceptance.distributions(model, each, sampling) for each in answers])


def speed(figures: Figures) -> dict[str, Any]:
    """The usual columns of a table of speeds."""
    return {
        "tokens a round": figures.tokens_per_round,
        "speed-up": figures.speedup.value,
        "speed-up low": figures.speedup.low,
        "speed-up high": figures.speedup.high,
    }
