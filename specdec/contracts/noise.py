"""Randomness that belongs to a prompt, not to its place in a batch."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from specdec.pytrees import pytree, static


@pytree
class Noise:
    """One threefry key a row.

    Shared noise depends on the seed and the position alone, so drafter and target see the same
    numbers. Otherwise every `fork` is independent, as the rejection rules need.
    """

    keys: UInt32[Array, "B 2"]
    shared: bool = static(default=True)

    @classmethod
    def from_seeds(cls, seeds: Array, shared: bool = True) -> "Noise":
        """`seeds` is `[B]`, or `[B, 2]` with the high and low halves of 64-bit seeds."""
        words = seeds.astype(jnp.uint32)
        return cls(
            words if words.ndim == 2 else jnp.stack([jnp.zeros_like(words), words], -1), shared
        )

    def fork(self, label: int | Array) -> "Noise":
        """Noise for another round, purpose or branch. Shared noise stays as it is."""
        if self.shared:
            return self
        labels = jnp.broadcast_to(label, self.keys.shape[:1])
        return dataclasses.replace(self, keys=jax.random.key_data(self._fold(labels)))

    def pinned(self) -> "Noise":
        """This noise, shared among all who use it from here on."""
        return dataclasses.replace(self, shared=True)

    def gumbel(self, position: Int[Array, " B"], size: int) -> Float[Array, "B size"]:
        """The noise of the token at `position`. An entry does not depend on `size`."""
        with jax.threefry_partitionable(True):
            return jax.vmap(lambda key: jax.random.gumbel(key, (size,), jnp.float32))(
                self._fold(position)
            )

    def uniform(self, size: int) -> Float[Array, "B size"]:
        """Draws from `[0, 1)`."""
        with jax.threefry_partitionable(True):
            return jax.vmap(lambda key: jax.random.uniform(key, (size,), jnp.float32))(
                self._typed()
            )

    def _typed(self) -> Array:
        return jax.random.wrap_key_data(self.keys, impl="threefry2x32")

    def _fold(self, labels: Array) -> Array:
        return jax.vmap(jax.random.fold_in)(self._typed(), labels)
