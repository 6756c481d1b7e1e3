"""PonderNet's halting heads for a frozen model."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specdec.errors import set_number
from specdec.pytrees import pytree, static
from specdec.training.batches import Batch
from specdec.training.losses import cross_entropy
from specdec.training.objective import Metrics, Params, check_choice
from specdec.training.objectives.exits import ExitTraining


@pytree
class Ponder(ExitTraining):
    """Learns when to halt (Banino et al., arXiv 2107.05407). The last layer always does.

    The loss is the expected cross-entropy over the exits, plus `beta * KL(halting || prior)`.

    Attributes:
        prior: The probability of halting at each exit under the geometric prior.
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
