"""A whole training run as plain values: what `specdec train --config` describes."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from specdec import training
from specdec.checkpoints.loading import load
from specdec.contracts import Sampling
from specdec.errors import SpecdecError
from specdec.io.prompts import read_prompts
from specdec.methods import plugins
from specdec.methods.registry import OBJECTIVES
from specdec.models import Transformer, TransformerConfig
from specdec.training.examples import Example, encode_pairs
from specdec.training.objective import Objective, check_trainable
from specdec.training.objectives.jacobi_tuning import JacobiTuning
from specdec.training.pairs import Pair, read_pairs
from specdec.training.progress import Reporter
from specdec.training.recording import record_taps
from specdec.training.scratch import fresh_model
from specdec.training.settings import Settings
from specdec.training.trajectories import collect

OBJECTIVES.update(plugins.listed(training, Objective) | OBJECTIVES)

_MODELS = {"model", "target"}
_NO_ANSWER = "-"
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
        objective: A key of `OBJECTIVES` or `module:Class`, with any `:field=value` after it.
        options: The objective's own fields.
        target: The teacher, for distillation.
        scratch: Sizes for a fresh Llama, which takes only the tokenizer of `model`.
        chat: Whether prompts get the model's chat template.
        text: Who writes the answers: the "data", the "model" or the "target". By default the data,
            except for the objectives that need the model's Jacobi trajectories.
        collect: Arguments of `collect` and fields of `Sampling`, for answers that a model writes.
        trainer: Fields of `Settings`.
        chat_options: Variables of the chat template. A record's own tools win.
        encoding: That of `data`, such as cp1251. By default it is detected.
        prompts: In place of `data`, a file of prompts alone, if a model writes the answers.
        vocabulary: For a head that can have one: so many of the answers' commonest tokens.
        record: For a head with taps: the model reads each example once, and not in every step.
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
    chat_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    encoding: str = ""
    prompts: str = ""
    vocabulary: int = 0
    record: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            kind = dict if field.default is dataclasses.MISSING else type(field.default)
            if not isinstance(value := getattr(self, field.name), kind):
                raise SpecdecError(f"{field.name} must be a {kind.__name__}, not {value!r:.60}.")
        for name in ("model", "prompts" if self.prompts else "data", "out"):
            if not getattr(self, name):
                raise SpecdecError(f"No {name} was given. Set it in the config, or with --{name}.")
        build = self._objective()[0]
        if (self.vocabulary or self.record) and not hasattr(build, "with_vocabulary"):
            raise SpecdecError("vocabulary and record apply only to eagle3 and dspark.")
        plugins.check_keys("scratch", self.scratch, _SIZES)
        plugins.check_keys("collect", self.collect, _COLLECTING)
        plugins.check_keys("trainer", self.trainer, plugins.parameters(Settings)[0])
        self.settings()
        self._check_text()

    def settings(self) -> Settings:
        return Settings(**self.trainer)

    def prepare(self, progress: Reporter | None = None) -> tuple[Objective, Sequence[Example]]:
        """Loads the data and the models. Answers go to `OUT.collected`, states to `OUT.taps`."""
        pairs = self._pairs()
        models = {"model": self._model()} | ({"target": _load(self.target)} if self.target else {})
        build, settings = self._objective()
        objective: Any = plugins.make(Objective, build, **models, **settings)
        examples: Sequence[Example] = encode_pairs(
            objective.model, pairs, chat=self.chat, chat_options=self.chat_options
        )
        if self._writer != "data":
            examples = self._answered(examples, progress)
        if self.vocabulary:
            objective = objective.with_vocabulary(examples, self.vocabulary)
        if self.record:
            examples = record_taps(load(self.model), examples, self._beside("taps"), objective.taps)
        return objective, examples

    def _pairs(self) -> list[Pair]:
        encoding = self.encoding or None
        if self.prompts:
            records = read_prompts(self.prompts, encoding=encoding)
            return [Pair(record.first_prompt(), _NO_ANSWER) for record in records]
        templates = {"prompt": self.prompt, "answer": self.answer, "group": self.group}
        return read_pairs(self.data, **templates, encoding=encoding)

    def _answered(
        self, examples: Sequence[Example], progress: Reporter | None
    ) -> Sequence[Example]:
        options: dict[str, Any] = {} if self._needs_trajectories else {"block": 1}
        options |= {key: value for key, value in self.collect.items() if key not in _SAMPLING}
        sampling = Sampling(**{k: value for k, value in self.collect.items() if k in _SAMPLING})
        writer, folder = load(getattr(self, self._writer)), self._beside("collected")
        return collect(writer, examples, folder, sampling=sampling, progress=progress, **options)

    def _beside(self, suffix: str) -> str:
        return f"{os.path.abspath(Path(self.out).expanduser())}.{suffix}"

    def _objective(self) -> tuple[plugins.Build, dict[str, Any]]:
        """What makes the objective, and its checked arguments other than the models."""
        name, texts = plugins.split(OBJECTIVES, self.objective)
        build = plugins.find("objective", OBJECTIVES, name, Objective)
        fields, required = plugins.parameters(build)
        if "target" not in fields if self.target else "target" in required:
            need = "takes no target. Leave it out" if self.target else "needs a target. Name one"
            raise SpecdecError(f"The objective {name} {need}.")
        if "model" not in fields:
            raise SpecdecError(f"The objective {name} must have a parameter named model.")
        # `options` can hold lists and objects too.
        own = {k: types or plugins.ANY for k, types in fields.items() if k not in _MODELS}
        settings = plugins.read_settings(own, texts)
        for key in settings.keys() & self.options.keys():
            raise SpecdecError(f"{key} is set both in objective and in options.")
        settings |= self.options
        plugins.check_settings(f"objective={name}", own, required - _MODELS, settings)
        return build, settings

    @property
    def _needs_trajectories(self) -> bool:
        build = self._objective()[0]
        return isinstance(build, type) and issubclass(build, JacobiTuning)

    @property
    def _writer(self) -> str:
        return self.text or ("model" if self._needs_trajectories else "data")

    def _check_text(self) -> None:
        writers = () if self._needs_trajectories else ("data",)
        writers += ("model",) * (not self.scratch) + ("target",) * bool(self.target)  # type: ignore[assignment]
        if self._writer not in writers:
            raise SpecdecError(
                f"text={self._writer!r:.40} does not fit this objective and these models. Choose "
                f"from {writers}; a model that starts from scratch cannot write its own."
            )
        if self.collect and self._writer == "data":
            raise SpecdecError("collect applies only if a model writes the answers. Set `text`.")
        if self.prompts and (self.data or self._writer == "data" or self._needs_trajectories):
            raise SpecdecError(
                "prompts takes the place of data, and only where `text` has a model write the "
                "answers and the objective reads no reference. Give --data alone."
            )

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
