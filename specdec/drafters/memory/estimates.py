"""Weighs the evidence for a node's children with a small network. It changes only the speed."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.drafters.memory import fitted
from specdec.drafters.memory.copies import Census, Copies
from specdec.drafters.memory.table import Found, is_first
from specdec.pytrees import pytree

GREEDY, SAMPLED = 0, 1
_ABSENT, _FEW_TOKENS = -1e4, 100
Weights = tuple[Float[Array, "F+1 H"], Float[Array, "H+1 2"]]


@pytree
class Evidence:
    """The `C` tokens that some source proposes after each of `W` nodes."""

    tokens: Int[Array, "B W C"]
    features: Float[Array, "B W C F"]
    is_real: Bool[Array, "B W C"]
    """False for an empty place, and for a token's second mention."""

    @classmethod
    def of(cls, found: Found, copies: Copies, census: Census) -> "Evidence":
        """`found` has some entries for each node."""
        sources = [
            jnp.where(found.probs > 0, found.tokens, -1).reshape(*copies.tokens.shape[:2], -1),
            jnp.where(copies.lengths > 0, copies.tokens, -1),
            jnp.repeat(census.commonest[:, None], copies.tokens.shape[1], 1),
        ]
        tokens = jnp.concatenate(sources, -1)
        counts = census.count(tokens)
        probs = (tokens[..., None, None] == found.tokens[:, :, None]) * found.probs[:, :, None]
        lengths = jnp.float32(copies.lengths)[:, :, None]
        own = (tokens[..., None] == copies.tokens[:, :, None]) * lengths
        nearness = jax.lax.rsqrt(jnp.float32(copies.distances))[:, :, None]
        of_token = [
            jnp.log1p(own.max(-1)),
            (own**3).sum(-1) / jnp.maximum((lengths**3).sum(-1), 1),
            jnp.sqrt((own > 0).sum(-1)),
            ((own > 0) * nearness).max(-1),
            counts > 0,
            3 * jnp.sqrt(counts / (census.total[:, None, None] + _FEW_TOKENS)),
        ]
        of_node = [
            (found.counts > 0) * jax.lax.rsqrt(jnp.float32(jnp.maximum(found.counts, 1))),
            jnp.log1p(lengths.max(-1)),
        ]
        features = [
            jnp.sqrt(probs.sum(-1)),
            jnp.stack([jnp.float32(x) for x in of_token], -1),
            *(jnp.broadcast_to(x[:, :, None], (*tokens.shape, x.shape[-1])) for x in of_node),
        ]
        is_real = (tokens >= 0) & is_first(tokens[..., None] == tokens[..., None, :])
        return cls(tokens, jnp.concatenate(features, -1), is_real)

    def log_probs(self, weights: Weights | None = None) -> Float[Array, "B W C+1 2"]:
        """That each token comes next, and last that none does: when `GREEDY`, and if `SAMPLED`."""
        first, second = weights or (
            jnp.array(x, jnp.float32).T for x in (fitted.HIDDEN, fitted.OUTPUT)
        )
        hidden = jax.nn.relu(self.features @ first[:-1] + first[-1])
        scores = jnp.where(self.is_real[..., None], hidden @ second[:-1] + second[-1], _ABSENT)
        return jax.nn.log_softmax(jnp.pad(scores, ((0, 0), (0, 0), (0, 1), (0, 0))), 2)
