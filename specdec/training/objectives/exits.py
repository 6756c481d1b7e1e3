"""What the objectives of exit heads share. Heads start as the logit lens, or undecided."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float

from specdec import ops
from specdec.early_exit.heads import ExitHeads, checked_layers, through_lens
from specdec.early_exit.parts import check_transformer
from specdec.errors import SpecdecError
from specdec.models.layers import Hidden
from specdec.pytrees import pytree, replace_unchecked, static
from specdec.training.batches import Batch, Row
from specdec.training.examples import Example
from specdec.training.objective import HeadTraining, Metrics, Params
from specdec.training.recording import Place, Recording


@pytree
class ExitTraining(HeadTraining):
    """Trains exit heads on a frozen model.

    Attributes:
        layers: After how many layers there are heads. By default, after every layer, or wherever
            the recording has states.
        recording: From `record`. The model then does not run, and may have any precision.
    """

    layers: Any = static(default=None)
    recording: Recording | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.recording is None:
            super().__post_init__()
        check_transformer(self.model)
        depth = self.model.config.layers
        default = getattr(self.recording, "layers", range(1, depth))
        layers = checked_layers(default if self.layers is None else self.layers, depth)
        object.__setattr__(self, "layers", layers)
        if self.recording is not None and not (
            isinstance(self.recording, Recording)
            and self.recording.source.matches(self.model)
            and set(layers) <= set(self.recording.layers)
        ):
            raise SpecdecError(
                f"The recording is not of {self.model.info.name} at layers {list(layers)}. Make "
                "one with training.record."
            )

    @property
    @abc.abstractmethod
    def parts(self) -> tuple[str, ...]: ...

    @property
    def terms(self) -> Mapping[str, int]:
        return {"answer": 1 if self.recording is None else 2}

    def lay_out(self, row: Row, example: Example, rng: np.random.Generator) -> None:
        if self.recording is None:
            return super().lay_out(row, example, rng)
        if not isinstance(example, Place):
            raise SpecdecError("With a recording, train on recording.examples().")
        row.mark("answer", row.add([0], len(row.nodes) - 1), example.answer, [example.index])

    def init(self, seed: int) -> Params:
        return jax.tree.map(
            lambda x: np.zeros(x.shape[::-1], np.float32), self.heads(None).declare()
        )

    def heads(self, params: Params) -> ExitHeads:
        if params and "lens" in params:
            # Trained as a change to the identity, so that weight decay pulls to the logit lens.
            identity = np.eye(self.model.config.width, dtype=np.float32)
            lenses = {k: x | {"weight": x["weight"] + identity} for k, x in params["lens"].items()}
            params = params | {"lens": lenses}
        return ExitHeads(params, self.model.config, layers=self.layers, parts=self.parts)

    def frozen(self) -> "ExitTraining":
        if self.recording is None:
            return self
        name, params = self.model.config.output_table, self.model.params
        table = params[name]["weight"]
        if "lens" in self.parts:  # Its gradient passes through the output matrix.
            table = _as_matrix(table)
        kept = {name: {"weight": table}, "final_norm": params["final_norm"]}
        return replace_unchecked(self, model=dataclasses.replace(self.model, params=kept))

    def _states(self, batch: Batch) -> dict[int, Hidden]:
        """At the marks, after each of `layers` and after the last."""
        marks, depth = batch.marks["answer"], self.model.config.layers
        if self.recording is None:
            states = batch.states(lax.stop_gradient(self.model))
            return {i: marks.read(states[i]).astype(jnp.float32) for i in (*self.layers, depth)}
        recorded = self.recording.states[marks.targets[..., 1]].astype(jnp.float32)
        columns = enumerate((*self.recording.layers, depth))
        return {i: recorded[:, :, k] for k, i in columns if i in (*self.layers, depth)}

    def _logits(
        self, heads: ExitHeads, states: dict[int, Hidden]
    ) -> tuple[Float[Array, "exits B R V"], Float[Array, "B R V"]]:
        """The exits' logits, and the whole model's."""
        model = lax.stop_gradient(self.model)
        read = jnp.stack([through_lens(heads, i, states[i]) for i in self.layers])
        logits = model.logits(lax.collapse(read, 0, 2))
        return logits.reshape(*read.shape[:3], -1), model.logits(states[model.config.layers])

    def _odds(self, heads: ExitHeads, part: str, states: dict[int, Hidden]) -> Array:
        return jnp.stack([heads.judge(part, i, states[i]) for i in self.layers])


@jax.jit
def _as_matrix(table: ops.Weight) -> Array:
    return ops.embed(table, jnp.arange(table.shape[1])).T


def judged(batch: Batch, odds: Float[Array, "exits B R"], truth: Array) -> Metrics:
    marks = batch.marks["answer"]
    return {
        "loss": marks.mean(optax.sigmoid_binary_cross_entropy(odds, truth).mean(0)),
        "accuracy": marks.mean(((odds > 0) == truth).mean(0)),
    }
