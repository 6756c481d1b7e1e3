"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Angles = tuple[Float[Array, "B T half"], Float[Array, "B T half"]]
"""Cosines and sines."""


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Divides every frequency by `factor` (Chen et al., arXiv 2306.15595)."""

    factor: float

    def kept(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        """For each frequency, from 0 if it is fully divided to 1 if it is left alone."""
        return np.zeros_like(frequencies)


@dataclasses.dataclass(frozen=True)
class Llama3Stretch(Stretch):
    """Spares the frequencies that turn often within the original context."""

    original_context: int
    slow_turns: float
    fast_turns: float

    def kept(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = frequencies * self.original_context / math.tau
        return np.clip((turns - self.slow_turns) / (self.fast_turns - self.slow_turns), 0, 1)


@dataclasses.dataclass(frozen=True)
class YarnStretch(Llama3Stretch):
    """The same with a ramp over the frequencies' indices (Peng et al., arXiv 2309.00071)."""

    whole_indices: bool = True

    def kept(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_context / (turns * math.tau), theta)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.whole_indices:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotates the first `fraction` of each head, and multiplies that part by `amplitude`."""

    theta: float = 10_000.0
    fraction: float = 1.0
    stretch: Stretch | None = None
    amplitude: float = 1.0

    def dims(self, head_dim: int) -> int:
        return int(head_dim * self.fraction)

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians per position, in float64."""
        dims = self.dims(head_dim)
        plain = self.theta ** -(np.arange(0, dims, 2) / dims)
        if self.stretch is None:
            return plain
        kept = self.stretch.kept(plain, self.theta)
        return plain * (kept + (1 - kept) / self.stretch.factor)

    def angles(
        self, positions: Int[Array, "B T"], head_dim: int, regime: Int[Array, " B"] | None = None
    ) -> Angles:
        """Always float32: bfloat16 cannot even tell position 256 from 257.

        Without a `regime`, each row is a whole text, as in training.
        """
        whole = positions.max(-1) + 1 if regime is None else regime
        lengths = jnp.maximum(positions + 1, whole[..., None])[..., None]
        radians = positions[..., None].astype(jnp.float32) * self.pace(lengths, head_dim)
        return jnp.cos(radians) * self.amplitude, jnp.sin(radians) * self.amplitude

    def pace(self, lengths: Int[Array, "B T 1"], head_dim: int) -> Any:
        """The float32 frequencies for tokens that are read as part of texts of these lengths."""
        return self.frequencies(head_dim).astype(np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DividedRope(Rope):
    """Each frequency has its own divisor, which is how GGUF stores Llama 3's stretch."""

    divisors: tuple[float, ...]

    def frequencies(self, head_dim: int) -> np.ndarray:
        return super().frequencies(head_dim) / np.array(self.divisors)


@dataclasses.dataclass(frozen=True)
class ProportionalRope(Rope):
    """Pairs and frequencies are those of the whole head, but only the fastest `fraction` turn."""

    def dims(self, head_dim: int) -> int:
        return head_dim

    def frequencies(self, head_dim: int) -> np.ndarray:
        turns = np.arange(head_dim // 2) < self.fraction * head_dim // 2
        return super().frequencies(head_dim) * turns
