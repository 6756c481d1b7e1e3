"""Randomness that belongs to a prompt, not to its place in a batch."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from specdec.ops import reductions
from specdec.pytrees import pytree, static


@pytree
class Noise:
    """The source of all randomness in a decode: one threefry key for each row.

    Tokens are sampled by the Gumbel-max trick. *Shared* noise depends only on the seed and the
    position in the text, so drafter and target see the same numbers, and a seed gives the same
    output with any drafter. Rejection sampling needs independent draws instead, which `fork` gives
    when the noise is not shared. Methods are pure: the same call returns the same numbers.
    """

    keys: UInt32[Array, "B 2"]
    """The raw data of each row's key."""
    shared: bool = static(default=True)
    """Whether `fork` leaves the keys unchanged. It comes from `Verifier.shares_noise`."""

    @classmethod
    def from_seeds(cls, seeds: Array, shared: bool = True) -> "Noise":
        """Noise from `[B]` seeds, or from `[B, 2]` high and low halves of 64-bit seeds."""
        words = seeds.astype(jnp.uint32)
        return cls(
            words if words.ndim == 2 else jnp.stack([jnp.zeros_like(words), words], -1), shared
        )

    def fork(self, label: int | Array) -> "Noise":
        """Independent noise for another round, purpose or branch. Shared noise stays as it is.

        Args:
            label: An integer, or `[B]` of them. Equal labels give equal noise.
        """
        if self.shared:
            return self
        labels = jnp.broadcast_to(label, self.keys.shape[:1])
        return dataclasses.replace(self, keys=jax.random.key_data(self._fold(labels)))

    def pinned(self) -> "Noise":
        """The same keys as shared noise, so that all later forks agree with each other."""
        return dataclasses.replace(self, shared=True)

    def gumbel(self, position: Int[Array, " B"], size: int) -> Float[Array, "B size"]:
        """Standard Gumbel noise for sampling one token in each row.

        Args:
            position: `[B]` the position in the text of the token to be sampled.
            size: The static width of the logits. An entry does not depend on it, so models whose
                vocabularies are padded differently still share their noise.
        """
        return reductions.gumbel(jax.random.key_data(self._fold(position)), size)

    def uniform(self, size: int) -> Float[Array, "B size"]:
        """`size` uniform draws from `[0, 1)` for each row. They depend on the keys alone."""
        with jax.threefry_partitionable(True):
            return jax.vmap(lambda key: jax.random.uniform(key, (size,), jnp.float32))(
                self._typed()
            )

    def _typed(self) -> Array:
        return jax.random.wrap_key_data(self.keys, impl="threefry2x32")

    def _fold(self, labels: Array) -> Array:
        return jax.vmap(jax.random.fold_in)(self._typed(), labels)


def gumbel_at(
    noise: Noise, position: Int[Array, " B"], ids: Int[Array, "B K"]
) -> Float[Array, "B K"]:
    """The entries `ids` of `noise.gumbel`, without the rest of the vocabulary. For drafters only.

    It repeats how JAX makes an entry from the key and the entry's index. If that changed, fewer
    draft tokens would be accepted, but the output would stay the same.
    """
    keys = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))(noise._fold(position), ids)
    words = jax.random.key_data(keys)
    uniform = ((words[..., 0] ^ words[..., 1]) >> 9).astype(jnp.float32) * 2.0**-23
    return -jnp.log(-jnp.log(jnp.maximum(uniform, jnp.finfo(jnp.float32).tiny)))
