"""A whole training run as plain values: what `specdec train --config` describes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from specdec.contracts import Sampling
from specdec.errors import SpecdecError
from specdec.io.loading import load
from specdec.models import Transformer, TransformerConfig
from specdec.training.examples import Example, encode_pairs, read_pairs
from specdec.training.objective import Objective, check_choice, check_trainable
from specdec.training.objectives.consistency import Consistency
from specdec.training.objectives.distillation import Distillation
from specdec.training.objectives.eagle import Eagle
from specdec.training.objectives.exit_classifier import ExitClassifier
from specdec.training.objectives.exit_probe import ExitProbe
from specdec.training.objectives.layer_skip import LayerSkip
from specdec.training.objectives.medusa import Medusa
from specdec.training.objectives.next_token import NextToken
from specdec.training.objectives.ponder import Ponder
from specdec.training.objectives.tuned_lens import TunedLens
from specdec.training.progress import Reporter
from specdec.training.scratch import fresh_model
from specdec.training.settings import Settings
from specdec.training.trajectories import collect

OBJECTIVES: dict[str, type[Objective]] = {
    "next_token": NextToken,
    "consistency": Consistency,
    "distillation": Distillation,
    "medusa": Medusa,
    "eagle": Eagle,
    "layer_skip": LayerSkip,
    "tuned_lens": TunedLens,
    "exit_classifier": ExitClassifier,
    "exit_probe": ExitProbe,
    "ponder": Ponder,
}

_SAMPLING = tuple(field.name for field in dataclasses.fields(Sampling))
_COLLECTING = ("block", "sliding", "max_new_tokens", "batch_size", "augment", "seed", *_SAMPLING)
_SIZES = (
    "width",
    "layers",
    "heads",
    "kv_heads",
    "head_dim",
    "mlp_width",
    "max_context",
    "tied_head",
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The keys of a training config.

    Attributes:
        model: What is trained, or what heads are trained for: a hub name or a folder.
        data: A file of records, which the templates `prompt`, `answer` and `group` read.
        out: The run's folder.
        objective: A key of `OBJECTIVES`.
        options: The objective's own fields.
        target: The teacher, for distillation.
        scratch: Sizes for a fresh Llama, which takes only the tokenizer of `model`.
        chat: Whether prompts get the model's chat template.
        text: Who writes the answers: the "data", the "model" or the "target". By default the data,
            except for the consistency loss, which needs the model's trajectories.
        collect: Arguments of `collect` and fields of `Sampling`, for answers that a model writes.
        trainer: Fields of `Settings`.
    """

    model: str = ""
    data: str = ""
    out: str = ""
    objective: str = "next_token"
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    target: str = ""
    scratch: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    prompt: str = "{prompt}"
    answer: str = "{answer}"
    group: str = ""
    chat: bool = True
    text: str = ""
    collect: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    trainer: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            kind = dict if field.default is dataclasses.MISSING else type(field.default)
            if not isinstance(value := getattr(self, field.name), kind):
                raise SpecdecError(f"{field.name} must be a {kind.__name__}, not {value!r:.60}.")
        for name in ("model", "data", "out"):
            if not getattr(self, name):
                raise SpecdecError(f"No {name} was given. Set it in the config, or with --{name}.")
        check_choice("objective", self.objective, tuple(OBJECTIVES))
        fields = [field.name for field in dataclasses.fields(OBJECTIVES[self.objective])]
        if bool(self.target) != ("target" in fields):
            need = "takes no target. Leave it out" if self.target else "needs a target. Name one"
            raise SpecdecError(f"The objective {self.objective} {need}.")
        _check_keys("options", self.options, [n for n in fields if n not in ("model", "target")])
        _check_keys("scratch", self.scratch, _SIZES)
        _check_keys("collect", self.collect, _COLLECTING)
        _check_keys("trainer", self.trainer, [field.name for field in dataclasses.fields(Settings)])
        self.settings()
        self._check_text()

    def settings(self) -> Settings:
        return Settings(**self.trainer)

    def prepare(self, progress: Reporter | None = None) -> tuple[Objective, Sequence[Example]]:
        """Loads the data and the models. Answers that a model writes go to `OUT.collected`."""
        pairs = read_pairs(self.data, prompt=self.prompt, answer=self.answer, group=self.group)
        models = {"model": self._model()} | ({"target": _load(self.target)} if self.target else {})
        objective = OBJECTIVES[self.objective](**models, **self.options)
        examples = encode_pairs(objective.model, pairs, chat=self.chat)
        if self._writer == "data":
            return objective, examples
        options: dict[str, Any] = {} if self.objective == "consistency" else {"block": 1}
        options |= {key: value for key, value in self.collect.items() if key not in _SAMPLING}
        sampling = Sampling(**{k: value for k, value in self.collect.items() if k in _SAMPLING})
        folder = f"{os.path.abspath(Path(self.out).expanduser())}.collected"
        writer = load(getattr(self, self._writer))
        return objective, collect(
            writer, examples, folder, sampling=sampling, progress=progress, **options
        )

    @property
    def _writer(self) -> str:
        return self.text or ("model" if self.objective == "consistency" else "data")

    def _check_text(self) -> None:
        writers = () if self.objective == "consistency" else ("data",)
        writers += ("model",) * (not self.scratch) + ("target",) * bool(self.target)  # type: ignore[assignment]
        if self._writer not in writers:
            raise SpecdecError(
                f"text={self._writer!r:.40} does not fit this objective and these models. Choose "
                f"from {writers}; a model that starts from scratch cannot write its own."
            )
        if self.collect and self._writer == "data":
            raise SpecdecError("collect applies only if a model writes the answers. Set `text`.")

    def _model(self) -> Transformer:
        model = _load(self.model)
        if not self.scratch:
            return model
        config = TransformerConfig(vocab_size=model.vocab_size, **self.scratch)
        return fresh_model(config, model.info, self.settings().seed)


def _load(name: str) -> Transformer:
    # On the host, since one accelerator may not hold a model that the trainer will split.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        model = load(name, native=False, dtype="float32")
    check_trainable(name, model)
    return model


def _check_keys(section: str, values: Mapping[str, Any], known: Sequence[str]) -> None:
    for key in values:
        if key not in known:
            raise SpecdecError(f"{section} has no key {key!r:.40}. Its keys: {', '.join(known)}.")
