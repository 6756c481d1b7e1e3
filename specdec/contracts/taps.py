"""The target's hidden states at each position of the text, for drafters that read them."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.ops.pages import PageTable, Pools, read_entries, write_entries
from specdec.pytrees import pytree, static


@pytree
class Taps:
    """The states of the tokens in the target's KV cache. They lie in the same pages."""

    states: tuple[Pools, ...]
    """An array with one head for each of `layers`."""
    layers: tuple[int, ...] = static()
    table: PageTable = None
    pool: Hashable = static(default=None)

    def window(
        self, layers: Sequence[int], start: Int[Array, " B"], count: Int[Array, " B"], width: int
    ) -> tuple[Float[Array, "B width H"], ...]:
        """For each of `layers`, each row's `count` states from position `start` on.

        What lies beyond those, or before position 0, is 0. `width` is static.
        """
        steps = jnp.arange(width)
        index = start[:, None] + steps
        is_real = ((index >= 0) & (steps < count[:, None]))[..., None]
        chosen = (self.states[self.layers.index(layer)] for layer in layers)
        return tuple(
            jnp.where(is_real, read_entries(x, self.table, index)[:, 0], 0) for x in chosen
        )

    def written(
        self, start: Int[Array, " B"], count: Int[Array, " B"], new: Sequence[Array]
    ) -> "Taps":
        """With each row's leading `count` of `[B, T, H]` states, from position `start` on."""
        states = tuple(
            write_entries(old, self.table, start, count, values[:, None])
            for old, values in zip(self.states, new, strict=True)
        )
        return dataclasses.replace(self, states=states)
