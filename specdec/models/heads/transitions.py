"""How the token before a slot of a block changes that slot's logits."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from specdec.models.layers import Arrays, Hidden, Weights
from specdec.models.parameters import Parameter, module

MARKOV_TYPES = ("vanilla", "gated", "rnn")

Features = Float[Array, "B T R"]


@dataclasses.dataclass(frozen=True)
class Transition:
    """A bias of low rank: the product of some features with each token's row of `successors`.

    The features come from the previous token's row of `predecessors`.

    Attributes:
        kind: One of DSpark's `MARKOV_TYPES`, or "selector" for DFlash 2.
        candidates: If set, only that many of a slot's likeliest tokens may be drafted.
    """

    kind: str
    rank: int
    candidates: int | None = None

    def declare(self, width: int, inputs: int, outputs: int) -> Arrays:
        """`inputs` and `outputs` are the sizes of the target's and the head's vocabularies."""
        rank = self.rank
        modules = {
            "predecessors": module(Parameter("table", (inputs, rank))),
            "successors": module(Parameter("table", (outputs, rank))),
        }
        shapes = {
            "gated": (rank, width + rank),
            "rnn": (3 * rank, 2 * rank + width),
            "selector": (rank, width),
        }
        if shape := shapes.get(self.kind):
            modules["mixing"] = module(Parameter("matrix", shape), self.kind != "selector")
        return modules

    def __call__(
        self, weights: Weights, hidden: Hidden, previous: Features, memory: Features
    ) -> tuple[Features, Features]:
        """The features, and the memory for the next slot, which only "rnn" has. It starts at 0."""

        def mixed(*parts: Array) -> Array:
            return weights.dense("mixing", jnp.concatenate(parts, -1), out_dtype=jnp.float32)

        if self.kind == "gated":
            return previous * jax.nn.sigmoid(mixed(hidden, previous)), memory
        if self.kind == "selector":
            return previous * mixed(hidden), memory
        if self.kind == "rnn":
            gate, update, output = jnp.split(mixed(memory, previous, hidden), 3, -1)
            kept = jax.nn.sigmoid(gate)
            return jnp.tanh(output), kept * memory + (1 - kept) * jnp.tanh(update)
        return previous, memory
