"""Rotary embeddings that change once the text outgrows the original context.

transformers then rotates the whole text anew. A KV cache cannot follow that, and a token's logits
would depend on how many draft tokens come after it. Here the angles go on from where they were, at
the slower frequencies, so each depends on its position alone. Attention sees only differences of
angles, so two tokens on the same side of the boundary meet as they would in transformers.
"""

import abc
import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specdec.models.rotary import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SlowingRope(Rope, abc.ABC):
    original_context: int

    @abc.abstractmethod
    def slowdown(self, head_dim: int) -> np.ndarray:
        """What divides each frequency past the original context."""

    def radians(self, positions: Float[Array, "B T 1"], head_dim: int) -> Float[Array, "B T half"]:
        within = jnp.minimum(positions, self.original_context - 1)
        pace = (1 / self.slowdown(head_dim)).astype(np.float32)
        return super().radians(within + (positions - within) * pace, head_dim)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicRope(_SlowingRope):
    """Dynamic NTK scaling, at the frequencies of a text of `factor` times the original context."""

    factor: float

    def slowdown(self, head_dim: int) -> np.ndarray:
        growth = max(self.factor * (self.factor - 1) + 1, 1)
        return growth ** np.linspace(0, 1, self.dims(head_dim) // 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRope(_SlowingRope):
    """LongRoPE (Ding et al., arXiv 2402.13753), with two divisors for each frequency."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]

    def frequencies(self, head_dim: int) -> np.ndarray:
        return super().frequencies(head_dim) / np.array(self.short_factors)

    def slowdown(self, head_dim: int) -> np.ndarray:
        return np.divide(self.long_factors, self.short_factors)
