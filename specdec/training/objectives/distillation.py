"""Bringing a draft model closer to its target (Zhou et al., arXiv 2310.08461)."""

from jax import lax
from jaxtyping import Array

from specdec.errors import SpecdecError, set_number
from specdec.models import Transformer
from specdec.ops.reductions import first_argmax
from specdec.pytrees import pytree, static
from specdec.training.batches import Batch
from specdec.training.losses import DIVERGENCES
from specdec.training.objective import Metrics, Params, Tuning, check_choice, check_trainable


@pytree
class Distillation(Tuning):
    """Matches the target's whole distribution at each token of the answers.

    For the target's text or the draft's own, write the answers with `collect(..., block=1)`.

    Attributes:
        model: The draft.
        target: Stays frozen.
        divergence: "forward_kl", "reverse_kl" or "total_variation".
        temperature: Applied to both distributions.
    """

    target: Transformer
    divergence: str = static(default="forward_kl")
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_trainable("target", self.target)
        check_choice("divergence", self.divergence, tuple(DIVERGENCES))
        set_number(self, "temperature", 1e-3)
        ours, theirs = (
            (model.vocab_size, model.info.tokenizer and model.info.tokenizer.fingerprint)
            for model in (self.model, self.target)
        )
        if ours != theirs:
            raise SpecdecError(
                f"{self.model.info.name} and {self.target.info.name} have different vocabularies. "
                "Use a draft with the target's tokenizer and vocab_size."
            )

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        marks = batch.marks["answer"]
        student, teacher = (
            model.logits(marks.read(batch.states(model)[-1])) / self.temperature
            for model in (self.tuned(params), lax.stop_gradient(self.target))
        )
        return {
            "loss": marks.mean(DIVERGENCES[self.divergence](teacher, student)),
            "agreement": marks.mean(first_argmax(teacher) == first_argmax(student)),
        }
