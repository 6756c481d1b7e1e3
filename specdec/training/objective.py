"""What the trainer asks of an objective, and the two kinds: tuning a model and training heads."""

import abc
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from specdec.checkpoints.export import describe, export
from specdec.checkpoints.saved import save_heads
from specdec.errors import SpecdecError, set_integer
from specdec.models import Transformer
from specdec.models.encoder import refuse_encoder
from specdec.models.heads import Heads, Signature
from specdec.pytrees import pytree, replace_unchecked, static
from specdec.training.batches import Batch, Row
from specdec.training.examples import Example
from specdec.training.scratch import fresh_parameters

Params = Any
Metrics = dict[str, Float[Array, ""]]


@pytree
class Objective(abc.ABC):
    """A loss. Subclasses are `@pytree` classes, whose leaves stay frozen.

    Attributes:
        model: From `specdec.load(name, native=False, dtype="float32")` or `fresh_model`.
    """

    model: Transformer

    def __post_init__(self) -> None:
        check_trainable("model", self.model)

    @property
    def terms(self) -> Mapping[str, int]:
        """The names under which `lay_out` marks nodes, and how many targets each mark has."""
        return {"answer": 1}

    def lay_out(self, row: Row, example: Example, rng: np.random.Generator) -> None:
        """Adds an example to a row. By default, each token of the answer is a target."""
        row.mark("answer", row.add_answer(example.prompt, example.answer), example.answer)

    @abc.abstractmethod
    def init(self, seed: int) -> Params:
        """The arrays to train."""

    @abc.abstractmethod
    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        """Values of `Marks.mean`, among them "loss". `key` is fresh for each batch."""

    @abc.abstractmethod
    def result(self, params: Params) -> Any:
        """What has been trained: a model or heads."""

    @abc.abstractmethod
    def save(self, result: Any, folder: Path) -> None:
        """Writes the result so that `specdec.load` or `drafters.load` opens it."""

    def frozen(self) -> "Objective":
        """This objective without the arrays that only `init` reads."""
        return self

    def inspect(self, params: Params, examples: Sequence[Example]) -> dict[str, float]:
        """Metrics that need more than a batch. Runs on the host, before each checkpoint."""
        return {}


@pytree
class Tuning(Objective):
    """An objective that changes the model itself.

    Attributes:
        lora: The rank of an update to each layer's matrices. 0 trains all weights.
    """

    lora: int = static(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        set_integer(self, "lora", 0, self.model.config.width)

    def init(self, seed: int) -> Params:
        if not self.lora:
            return self.model.params
        rng = np.random.default_rng(seed)

        def update(inputs: int, outputs: int) -> dict[str, np.ndarray]:
            narrowing = rng.standard_normal((inputs, self.lora), np.float32) * inputs**-0.5
            return {"lora_in": narrowing, "lora_out": np.zeros((self.lora, outputs), np.float32)}

        updates = [
            {
                name: update(*x[name]["weight"].shape)
                for name in self.model.config.layer(i).matrices()
            }
            for i, x in enumerate(self.model.params["layers"])
        ]
        return {"layers": tuple(updates)}

    def tuned(self, params: Params) -> Transformer:
        """The model for `Batch.states`, with any low-rank updates still apart."""
        if self.lora:
            pairs = zip(self.model.params["layers"], params["layers"], strict=True)
            layers = tuple(old | {n: old[n] | new[n] for n in new} for old, new in pairs)
            params = self.model.params | {"layers": layers}
        return dataclasses.replace(self.model, params=params)

    def result(self, params: Params) -> Transformer:
        def merged(module: dict[str, Any]) -> dict[str, Any]:
            if "lora_in" in module:
                module = dict(module)
                module["weight"] = module["weight"] + module.pop("lora_in") @ module.pop("lora_out")
            return module

        params = self.tuned(params).params
        layers = tuple({name: merged(x[name]) for name in x} for x in params["layers"])
        return dataclasses.replace(self.model, params=params | {"layers": layers})

    def save(self, result: Transformer, folder: Path) -> None:
        export(result, folder)

    def frozen(self) -> "Tuning":
        if self.lora:
            return self
        return replace_unchecked(self, model=dataclasses.replace(self.model, params={}))


@pytree
class HeadTraining(Objective):
    """An objective that trains `Heads` and leaves the model frozen."""

    @abc.abstractmethod
    def heads(self, params: Params) -> Heads:
        """The heads around `params`, which may be traced or None."""

    def init(self, seed: int) -> Params:
        return fresh_parameters(self.heads(None).declare(), seed)

    def result(self, params: Params) -> Heads:
        return dataclasses.replace(self.heads(params), trained_for=Signature.of(self.model))

    def save(self, result: Heads, folder: Path) -> None:
        save_heads(result, self.model, folder)


def check_trainable(name: str, model: object) -> None:
    """Refuses packed or quantized weights, and a model that could not be saved."""
    refuse_encoder(model, "Training")
    remedy = "Load it with specdec.load(name, native=False, dtype='float32')."
    if not isinstance(model, Transformer):
        raise SpecdecError(f"{name} must be a loaded model, not {type(model).__name__}. {remedy}")
    if any(leaf.dtype != np.float32 for leaf in jax.tree.leaves(model.params)):
        raise SpecdecError(f"{name} has packed, rounded or quantized weights. {remedy}")
    describe(model)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not isinstance(value, Hashable) or value not in choices:
        raise SpecdecError(f"{name} must be one of {choices}, not {value!r:.60}.")
