"""Exit heads on a frozen model. They start as the logit lens, or as an undecided judge."""

import abc
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.decoding.reductions import first_argmax
from specdec.drafters.vocabulary import check_same_tokenizer
from specdec.early_exit.heads import ExitHeads, checked_layers, output_table, through_lens
from specdec.early_exit.parts import check_transformer
from specdec.errors import SpecdecError, set_number
from specdec.loading import load
from specdec.models.layers import Hidden
from specdec.pytrees import pytree, static
from specdec.training.batches import Batch, Row
from specdec.training.examples import Example
from specdec.training.losses import cross_entropy, forward_kl
from specdec.training.objective import HeadTraining, Metrics, Params, check_choice, check_trainable
from specdec.training.recording import Place, Recording


@pytree
class _ExitTraining(HeadTraining):
    """What the objectives of exit heads share.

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

    def frozen(self) -> "_ExitTraining":
        if self.recording is None:
            return self
        name, params = output_table(self.model), self.model.params
        table = params[name]["weight"]
        if "lens" in self.parts:  # Its gradient passes through the output matrix.
            table = _as_matrix(table)
        bare = jax.tree.map(lambda leaf: leaf, self)
        kept = {name: {"weight": table}, "final_norm": params["final_norm"]}
        vars(bare)["model"] = dataclasses.replace(self.model, params=kept)
        return bare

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


def _regress(states: np.ndarray, last: np.ndarray) -> dict[str, np.ndarray]:
    states, last = states.astype(np.float32), last.astype(np.float32)
    centred, identity = states - states.mean(0), np.eye(states.shape[1], dtype=np.float32)
    weight = np.linalg.solve(centred.T @ centred + identity * len(identity) / 4, centred.T @ last)
    return {"weight": weight - identity, "bias": last.mean(0) - states.mean(0) @ weight}


@pytree
class TunedLens(_ExitTraining):
    """An affine map for each layer, fitted by KL to the last (Belrose et al., arXiv 2303.08112).

    With a recording it starts from a ridge regression of the last state, which saves most steps.
    """

    parts = ("lens",)

    def init(self, seed: int) -> Params:
        if self.recording is None:
            return super().init(seed)
        states, recorded = np.asarray(self.recording.states), self.recording.layers
        lenses = {
            str(i): _regress(states[:, recorded.index(i)], states[:, -1]) for i in self.layers
        }
        return {"lens": lenses}

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        exits, whole = self._logits(self.heads(params), self._states(batch))
        return {"loss": batch.marks["answer"].mean(forward_kl(whole, exits).mean(0))}


@pytree
class ExitClassifier(_ExitTraining):
    """CALM's classifier: whether an exit's top token is the whole model's.

    Attributes:
        lens: Trains a tuned lens too, and judges that instead of the logit lens.
    """

    lens: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("lens", self.lens, (False, True))

    @property
    def parts(self) -> tuple[str, ...]:
        return ("lens",) * self.lens + ("classifier",)

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        heads, states, marks = self.heads(params), self._states(batch), batch.marks["answer"]
        exits, whole = self._logits(heads, states)
        agrees = first_argmax(lax.stop_gradient(exits)) == first_argmax(whole)
        metrics = _judged(batch, self._odds(heads, "classifier", states), agrees)
        if self.lens:
            metrics["lens"] = marks.mean(forward_kl(whole, exits).mean(0))
            metrics["loss"] += metrics["lens"]
        return metrics


@pytree
class ExitProbe(_ExitTraining):
    """Sees a state and a draft's token, and predicts whether the whole model would pick that.

    Attributes:
        draft: A model that is loaded like `model`, or its name. A recording brings its own.
        confidence: Whether the probe also sees the draft's probability of its token.
    """

    draft: Any = None
    confidence: bool = static(default=True)
    parts = ("probe",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("confidence", self.confidence, (False, True))
        if (self.draft is None) == (getattr(self.recording, "proposed", None) is None):
            raise SpecdecError("The probe needs either a draft, or a recording made with one.")
        if isinstance(self.draft, str | os.PathLike):
            object.__setattr__(self, "draft", load(self.draft, native=False, dtype="float32"))
        if self.draft is not None:
            check_trainable("draft", self.draft)
            check_same_tokenizer(self.draft, self.model)

    def heads(self, params: Params) -> ExitHeads:
        return dataclasses.replace(super().heads(params), reads_confidence=bool(self.confidence))

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        heads, states = self.heads(params), self._states(batch)
        right, proposed, confidence = self._guesses(batch, states[self.model.config.layers])
        odds = [heads.probe(self.model, i, states[i], proposed, confidence) for i in self.layers]
        return _judged(batch, jnp.stack(odds), (proposed == right)[None])

    def _guesses(self, batch: Batch, last: Hidden) -> tuple[Int[Array, "B R"], Any, Any]:
        """The whole model's tokens, the draft's, and the draft's probabilities of its own."""
        marks, kept = batch.marks["answer"], self.recording
        if kept is not None:
            assert kept.proposed is not None and kept.confidence is not None
            index = marks.targets[..., 1]
            return marks.targets[..., 0], kept.proposed[index], kept.confidence[index]
        logits = self.draft.logits(marks.read(batch.states(self.draft)[-1]))
        chances = jax.nn.softmax(logits[..., : self.model.vocab_size])
        return first_argmax(self.model.logits(last)), first_argmax(chances), chances.max(-1)


@pytree
class Ponder(_ExitTraining):
    """Learns when to halt (Banino et al., arXiv 2107.05407). The last layer always does.

    The loss is the expected cross-entropy over the exits, plus `beta * KL(halting || prior)`.

    Attributes:
        prior: The chance of halting at each exit under the geometric prior.
        lens: Trains a lens by the same loss.
    """

    prior: float = 0.3
    beta: float = 0.01
    lens: bool = static(default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        set_number(self, "prior", 1e-6, 1 - 1e-6)
        set_number(self, "beta", 0)
        check_choice("lens", self.lens, (False, True))

    @property
    def parts(self) -> tuple[str, ...]:
        return ("lens",) * self.lens + ("halting",)

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        heads, states, marks = self.heads(params), self._states(batch), batch.marks["answer"]
        exits, whole = self._logits(heads, states)
        logits = jnp.concatenate([exits, whole[None]])
        losses = cross_entropy(logits, jnp.broadcast_to(marks.targets[..., 0], logits.shape[:-1]))
        odds = self._odds(heads, "halting", states)
        halting = _log_halting(odds)
        prior = _log_halting(jnp.full_like(odds, jax.scipy.special.logit(self.prior)))
        depths = np.array([*self.layers, self.model.config.layers])[:, None, None]
        task, divergence, layers = (
            marks.mean((jnp.exp(halting) * x).sum(0)) for x in (losses, halting - prior, depths)
        )
        return {"loss": task + self.beta * divergence, "task": task, "layers": layers}


def _log_halting(odds: Float[Array, "exits B R"]) -> Float[Array, "exits+1 B R"]:
    """The log-probability of halting at each exit, or else at the end."""
    surely = jnp.zeros_like(odds[:1])
    reached = jnp.concatenate([surely, jnp.cumsum(jax.nn.log_sigmoid(-odds), 0)])
    return reached + jnp.concatenate([jax.nn.log_sigmoid(odds), surely])


def _judged(batch: Batch, odds: Float[Array, "exits B R"], truth: Array) -> Metrics:
    marks = batch.marks["answer"]
    return {
        "loss": marks.mean(optax.sigmoid_binary_cross_entropy(odds, truth).mean(0)),
        "accuracy": marks.mean(((odds > 0) == truth).mean(0)),
    }
