"""A tuned lens for a frozen model."""

import numpy as np
from jaxtyping import Array

from specdec.pytrees import pytree
from specdec.training.batches import Batch
from specdec.training.losses import forward_kl
from specdec.training.objective import Metrics, Params
from specdec.training.objectives.exits import ExitTraining


@pytree
class TunedLens(ExitTraining):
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


def _regress(states: np.ndarray, last: np.ndarray) -> dict[str, np.ndarray]:
    states, last = states.astype(np.float32), last.astype(np.float32)
    centred, identity = states - states.mean(0), np.eye(states.shape[1], dtype=np.float32)
    weight = np.linalg.solve(centred.T @ centred + identity * len(identity) / 4, centred.T @ last)
    return {"weight": weight - identity, "bias": last.mean(0) - states.mean(0) @ weight}
