"""Rotary embeddings that change once the text outgrows the original context.

transformers then rotates the whole text anew. A KV cache cannot follow that, and a token's logits
would depend on how many draft tokens come after it. Here the angles go on from where they were, at
the slower frequencies, so each depends on its position alone.
"""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specdec.contracts import Model
from specdec.models.rotary import Rope
from specdec.models.transformer import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicRope(Rope):
    """Dynamic NTK scaling. Each step has the frequencies of the text that ends there."""

    original_context: int
    factor: float

    def radians(self, positions: Float[Array, "B T 1"], head_dim: int) -> Float[Array, "B T half"]:
        within = jnp.minimum(positions, self.original_context - 1)
        # The step at x positions beyond is (1 + rate * x) ** (power - 1) times the usual one. This
        # integrates them. A tiny last power gives the logarithm, which is the limit at 0.
        rate = self.factor / self.original_context
        powers = np.linspace(1, 1e-9, self.dims(head_dim) // 2, dtype=np.float32)
        beyond = jnp.expm1(powers * jnp.log1p(rate * (positions - within))) * (1 / (powers * rate))
        return super().radians(within + beyond, head_dim)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LongRope(Rope):
    """LongRoPE (Ding et al., arXiv 2402.13753), with two divisors for each frequency.

    Attention sees only differences of angles, so two tokens on the same side of the boundary meet
    as they would in transformers.
    """

    original_context: int
    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]

    def frequencies(self, head_dim: int) -> np.ndarray:
        return super().frequencies(head_dim) / np.array(self.short_factors)

    def radians(self, positions: Float[Array, "B T 1"], head_dim: int) -> Float[Array, "B T half"]:
        within = jnp.minimum(positions, self.original_context - 1)
        pace = np.divide(self.short_factors, self.long_factors, dtype=np.float32)
        return super().radians(within + (positions - within) * pace, head_dim)


def warn_past_original_context(model: Model, tokens: int) -> None:
    """Warns if a text this long leaves the range where the model's logits are transformers'."""
    parts = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, Transformer))
    configs = [part.config for part in parts if isinstance(part, Transformer)]
    read = min(tokens, model.max_context) - 1  # The last token is never an input.
    for rope in (each for config in configs for each in (config.rope, config.window_rope)):
        if isinstance(rope, DynamicRope | LongRope) and read > rope.original_context:
            _warn_once(model.info.name, rope.original_context)


@functools.cache
def _warn_once(name: str, context: int) -> None:
    warnings.warn(
        f"A prompt and its answer can pass the original context of {name}, {context:,} tokens. "
        "Beyond it, this kind of rope scaling gives other tokens than in transformers, and they "
        "may be worse. Shorten the prompt or max_new_tokens to stay within it.",
        stacklevel=1,
    )
