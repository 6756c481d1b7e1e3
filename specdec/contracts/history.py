"""The text so far: each row's prompt and output."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specdec.ops.rows import pick, write_rows
from specdec.pytrees import pytree


@pytree
class History:
    """The prompt and the output so far, in a buffer of fixed capacity."""

    tokens: Int[Array, "B C"]
    """Each row's text, from index 0 without padding. Entries from `length` on mean nothing."""
    length: Int[Array, " B"]
    """How many tokens each row has. Rows advance at their own pace."""

    def window(self, start: Int[Array, " B"], width: int) -> Int[Array, "B width"]:
        """Each row's `width` tokens from `start` on, with -1 outside the text."""
        index = start[:, None] + jnp.arange(width)
        inside = (index >= 0) & (index < self.length[:, None])
        return jnp.where(inside, pick(self.tokens, index), -1)

    def last(self, width: int) -> Int[Array, "B width"]:
        """Each row's last `width` tokens, with -1 before the text's start. `width` is static."""
        return self.window(self.length - width, width)

    def append(self, tokens: Int[Array, "B T"], count: Int[Array, " B"]) -> "History":
        """A new history with the first `count` of each row's `tokens` added.

        They must fit the capacity: tokens beyond it are dropped, but still counted in `length`.
        """
        return History(write_rows(self.tokens, self.length, tokens, count), self.length + count)
