"""The target's next-token distributions at the nodes of a draft tree."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.contracts.history import History
from specdec.contracts.noise import Noise
from specdec.contracts.sampling import Sampling
from specdec.contracts.trees import Shape
from specdec.ops.reductions import first_argmax
from specdec.ops.rows import pick
from specdec.pytrees import pytree


@pytree
class Distributions:
    """A model's next-token distributions after each node of a proposal.

    They are worked out one node at a time, on request: noise and filters cost more than a verifier
    can spend on nodes that it never visits. `node` is a slot or `ROOT`.
    """

    logits: Float[Array, "B N+1 V"]
    tokens: Int[Array, "B N"]
    shape: Shape
    history: History
    """The text up to the root."""
    sampling: Sampling

    def position(self, node: Int[Array, " B"]) -> Int[Array, " B"]:
        """Where the token after `node` stands in the text."""
        return self.history.length + pick(self.shape.depths, node + 1)

    def penalized(self, node: Int[Array, " B"]) -> Float[Array, "B V"]:
        path = jnp.where(pick(self.shape.lineage, node + 1), self.tokens, -1)
        return self.sampling.penalized(pick(self.logits, node + 1), self.history, path)

    def log_probs(self, node: Int[Array, " B"]) -> Float[Array, "B V"]:
        return self.sampling.log_probs(self.penalized(node))

    def perturbed(self, node: Int[Array, " B"], noise: Noise) -> Float[Array, "B V"]:
        return self.sampling.perturbed(self.penalized(node), noise, self.position(node))

    def draw(self, node: Int[Array, " B"], noise: Noise) -> Int[Array, " B"]:
        """The model's own token after `node`."""
        return first_argmax(self.perturbed(node, noise))
