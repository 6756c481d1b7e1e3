"""An EAGLE drafter for a frozen model (Li et al., arXiv 2401.15077)."""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from specdec.contracts import ROOT
from specdec.errors import set_number
from specdec.models.heads import EagleHead, unit_scale
from specdec.models.masked import masked_layer
from specdec.ops.reductions import first_argmax
from specdec.ops.rows import pick
from specdec.pytrees import pytree
from specdec.training.batches import Batch
from specdec.training.losses import forward_kl
from specdec.training.objective import HeadTraining, Metrics, Params


@pytree
class Eagle(HeadTraining):
    """Predicts each token's last hidden state from the token and the state before it.

    The loss is smooth L1 between the states, both at unit scale, plus KL between their logits.

    Attributes:
        token_weight: The weight of the KL.
        noise: The range of uniform noise on the input states, which are predictions when drafting.
    """

    token_weight: float = 0.1
    noise: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        set_number(self, "token_weight", 0)
        set_number(self, "noise", 0)

    def heads(self, params: Params) -> EagleHead:
        return EagleHead(params, self.model.config)

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        model, head = lax.stop_gradient(self.model), self.heads(params)
        marks, sight = batch.marks["answer"], batch.sight
        states = unit_scale(batch.states(model)[-1])
        noise = self.noise * jax.random.uniform(key, states.shape, minval=-1)
        # The shift by one: each token is paired with the hidden state of its parent.
        before = pick(states + noise.astype(states.dtype), batch.parents)
        before = jnp.where(batch.parents[..., None] == ROOT, 0, before)
        fused = head.fuse(model, before, batch.nodes(sight))
        predicted = masked_layer(head.layer(batch.dtype), 0, fused, sight, remat=batch.remat)
        predicted, states = unit_scale(marks.read(predicted)), marks.read(states)
        student, teacher = model.logits(predicted), model.logits(states)
        regression = marks.mean(optax.huber_loss(predicted.astype(jnp.float32), states).mean(-1))
        divergence = marks.mean(forward_kl(teacher, student))
        return {
            "loss": regression + self.token_weight * divergence,
            "regression": regression,
            "divergence": divergence,
            "agreement": marks.mean(first_argmax(teacher) == first_argmax(student)),
        }
