"""The text so far: each row's prompt and output."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specdec.ops.rows import write_rows
from specdec.pytrees import pytree


@pytree
class History:
    """Prompt and output so far, unpadded from index 0. Entries from `length` on mean nothing."""

    tokens: Int[Array, "B C"]
    length: Int[Array, " B"]

    def window(self, start: Int[Array, " B"], width: int) -> Int[Array, "B width"]:
        """`width` tokens from `start` on, with -1 outside the text."""
        index = start[:, None] + jnp.arange(width)
        inside = (index >= 0) & (index < self.length[:, None])
        return jnp.where(inside, jnp.take_along_axis(self.tokens, index, 1, mode="clip"), -1)

    def last(self, width: int) -> Int[Array, "B width"]:
        """The last `width` tokens, with -1 before the text's start."""
        return self.window(self.length - width, width)

    def append(self, tokens: Int[Array, "B T"], count: Int[Array, " B"]) -> "History":
        """Adds the first `count` of `tokens` to each row."""
        return History(write_rows(self.tokens, self.length, tokens, count), self.length + count)
