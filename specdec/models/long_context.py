"""Rotary embeddings whose frequencies depend on the length of the text, as in transformers.

Its `generate` rotates a whole prompt at the frequencies for the prompt's length, and then each new
token at those for the text so far. See `Model.regime` for how a KV cache follows that.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specdec.models.rotary import Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicRope(Rope):
    """Dynamic NTK scaling: beyond the original context, the base grows with the text."""

    original_context: int
    factor: float

    rereads_at = None

    def regime(self, prompt_length: Any, text_length: Any) -> Any:
        return prompt_length * (prompt_length > self.original_context)

    def pace(self, lengths: Int[Array, "B T 1"], head_dim: int) -> Any:
        beyond = jnp.maximum(lengths - self.original_context, 0).astype(jnp.float32)
        growth = jnp.log1p(beyond * np.float32(self.factor / self.original_context))
        powers = np.linspace(0, -1, self.dims(head_dim) // 2, dtype=np.float32)
        return super().pace(lengths, head_dim) * jnp.exp(powers * growth)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """LongRoPE (Ding et al., arXiv 2402.13753), with two divisors for each frequency.

    The long ones hold for all of a text that is longer than the original context. So an answer
    that crosses that boundary is prefilled again, together with its prompt.
    """

    original_context: int
    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]

    @property
    def rereads_at(self) -> int:
        return self.original_context + 1

    def regime(self, prompt_length: Any, text_length: Any) -> Any:
        return self.rereads_at * (text_length >= self.rereads_at)

    def frequencies(self, head_dim: int) -> np.ndarray:
        return super().frequencies(head_dim) / np.array(self.short_factors)

    def pace(self, lengths: Int[Array, "B T 1"], head_dim: int) -> Any:
        long = (super().frequencies(head_dim) / np.array(self.long_factors)).astype(np.float32)
        return jnp.where(lengths > self.original_context, long, super().pace(lengths, head_dim))
