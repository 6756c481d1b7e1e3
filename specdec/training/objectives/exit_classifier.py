"""CALM's exit classifier for a frozen model."""

from jax import lax
from jaxtyping import Array

from specdec.ops.reductions import first_argmax
from specdec.pytrees import pytree, static
from specdec.training.batches import Batch
from specdec.training.losses import forward_kl
from specdec.training.objective import Metrics, Params, check_choice
from specdec.training.objectives.exits import ExitTraining, judged


@pytree
class ExitClassifier(ExitTraining):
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
        metrics = judged(batch, self._odds(heads, "classifier", states), agrees)
        if self.lens:
            metrics["lens"] = marks.mean(forward_kl(whole, exits).mean(0))
            metrics["loss"] += metrics["lens"]
        return metrics
