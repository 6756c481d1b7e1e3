"""A probe that judges a draft's token from a frozen model's early state."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specdec.checkpoints.loading import load
from specdec.drafters.common.vocabulary import check_same_tokenizer
from specdec.early_exit.heads import ExitHeads
from specdec.errors import SpecdecError
from specdec.models.layers import Hidden
from specdec.ops.reductions import first_argmax
from specdec.pytrees import pytree, static
from specdec.training.batches import Batch
from specdec.training.objective import Metrics, Params, check_choice, check_trainable
from specdec.training.objectives.exits import ExitTraining, judged


@pytree
class ExitProbe(ExitTraining):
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
        right, proposed, confidence = self._draft_tokens(batch, states[self.model.config.layers])
        odds = [heads.probe(self.model, i, states[i], proposed, confidence) for i in self.layers]
        return judged(batch, jnp.stack(odds), (proposed == right)[None])

    def _draft_tokens(self, batch: Batch, last: Hidden) -> tuple[Int[Array, "B R"], Any, Any]:
        """The whole model's tokens, the draft's, and the draft's probabilities of its own."""
        marks, kept = batch.marks["answer"], self.recording
        if kept is not None:
            assert kept.proposed is not None and kept.confidence is not None
            index = marks.targets[..., 1]
            return marks.targets[..., 0], kept.proposed[index], kept.confidence[index]
        logits = self.draft.logits(marks.read(batch.states(self.draft)[-1]))
        probs = jax.nn.softmax(logits[..., : self.model.vocab_size])
        return first_argmax(self.model.logits(last)), first_argmax(probs), probs.max(-1)
