"""Ordinary language modelling."""

from jaxtyping import Array

from specdec.errors import set_number
from specdec.pytrees import pytree
from specdec.training.batches import Batch
from specdec.training.losses import cross_entropy
from specdec.training.objective import Metrics, Params, Tuning


@pytree
class NextToken(Tuning):
    """Cross-entropy on the answers, from scratch or as a fine-tune.

    Attributes:
        smoothing: Label smoothing.
    """

    smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        set_number(self, "smoothing", 0, 1)

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        model, marks = self.tuned(params), batch.marks["answer"]
        logits = model.logits(marks.read(batch.states(model)[-1]))
        return {"loss": marks.mean(cross_entropy(logits, marks.targets[..., 0], self.smoothing))}
