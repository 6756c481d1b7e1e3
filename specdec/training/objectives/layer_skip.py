"""Trains a model to answer from any layer (Elhoushi et al., arXiv 2404.16710)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specdec.errors import set_integer, set_number
from specdec.models import Transformer
from specdec.models.layers import Hidden
from specdec.models.masked import MaskedPass
from specdec.pytrees import pytree, static
from specdec.training.batches import Batch
from specdec.training.losses import cross_entropy
from specdec.training.objective import Metrics, Params, Tuning


@pytree
class LayerSkip(Tuning):
    """Cross-entropy after every layer, through the one head, while layers drop out.

    Attributes:
        dropout: The probability that a row skips the last layer. It falls to 0 at the first.
        growth: The loss after `n` layers has the weight `n ** growth`. CALM has 1.
        rotation: A batch scores the last layer and every `rotation`-th other, from a random start.
    """

    dropout: float = 0.1
    growth: float = 2.0
    rotation: int = static(default=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        set_number(self, "dropout", 0, 1)
        set_number(self, "growth", 0, 8)
        set_integer(self, "rotation", 1, self.model.config.layers)

    def loss(self, params: Params, batch: Batch, key: Array) -> Metrics:
        model, marks = self.tuned(params), batch.marks["answer"]
        depth, (dropping, rotating) = model.config.layers, jax.random.split(key)
        states = jnp.stack([marks.read(state) for state in self._states(model, batch, dropping)])
        early = np.arange(1, depth, self.rotation) + jax.random.randint(
            rotating, (), 0, self.rotation
        )
        exits = jnp.append(jnp.minimum(early, depth), depth)
        weights = jnp.append(early < depth, True) * (exits / depth) ** self.growth
        logits = model.logits(states[exits - 1].reshape(-1, *states.shape[2:]))
        logits = logits.reshape(len(exits), *marks.nodes.shape, -1)
        tokens = jnp.broadcast_to(marks.targets[..., 0], logits.shape[:-1])
        losses = jax.vmap(marks.mean)(cross_entropy(logits, tokens))
        return {"loss": (weights * losses).sum() / weights.sum(), "last_layer": losses[-1]}

    def _states(self, model: Transformer, batch: Batch, key: Array) -> list[Hidden]:
        """The hidden states after 1, 2, ... layers."""
        model, sight = dataclasses.replace(model, dtype=batch.dtype), batch.sight
        rates = self.dropout * (2 ** np.linspace(0, 1, model.config.layers) - 1)
        dropped = jax.random.bernoulli(key, rates, (len(batch.tokens), 1, 1, len(rates)))
        nodes = batch.nodes(sight)
        states, run = [model.embed(nodes)], MaskedPass(model, sight, nodes, remat=batch.remat)
        for layer in range(model.config.layers):
            after = run(layer, states[-1])
            states.append(jnp.where(dropped[..., layer], states[-1], after))
        return states[1:]
