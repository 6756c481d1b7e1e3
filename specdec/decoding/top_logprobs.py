"""The target's likeliest tokens at each position of an answer, for the rows that ask for them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import Model
from specdec.decoding.rounds import RoundResult
from specdec.errors import check_integer
from specdec.ops.platforms import columns
from specdec.ops.reductions import log_normalizer, top_k
from specdec.ops.rows import pick, write_rows
from specdec.pytrees import pytree

USUAL, MOST = 20, 1000
"""Counts up to `USUAL` share a compiled program."""


def check(count: int, target: Model) -> None:
    check_integer("top_logprobs", count, 0, min(MOST, target.vocab_size))


def width(counts: Sequence[int]) -> int:
    """The static number of columns for these counts, which is 0 if nobody asks."""
    return -(-max(counts) // USUAL) * USUAL


def wanted(counts: Sequence[int], width: int) -> Bool[np.ndarray, "B K"] | None:
    """`Inputs.top_logprobs` for rows with these counts."""
    return np.arange(width) < np.array(counts)[:, None] if width else None


def listed(ids: Any, logprobs: Any, count: int) -> list[list[tuple[int, float]]]:
    """For each position of `[T, K]` arrays, its first `count` pairs."""
    rows = zip(ids[:, :count].tolist(), logprobs[:, :count].tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


def likeliest(logits: Float[Array, "B V"], size: int) -> tuple[Array, Array]:
    """The ids and log-probabilities of the top tokens, padded to `[B, size]`."""
    top, ids = top_k(logits, min(size, logits.shape[1]))
    padding = (0, 0), (0, size - top.shape[1])
    return jnp.pad(ids, padding), jnp.pad(top - log_normalizer(logits)[:, None], padding)


@pytree
class TopLogprobs:
    """Indexed from the answer's start, likeliest first, and before any logits processor."""

    asks: Bool[Array, " B"]
    ids: Int[Array, "B C K"]
    logprobs: Float[Array, "B C K"]

    @classmethod
    def start(cls, wanted: Bool[Array, "B K"] | None, capacity: int) -> "TopLogprobs | None":
        if wanted is None:
            return None
        shape = len(wanted), capacity, wanted.shape[1]
        return cls(wanted.any(1), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))

    def after(self, result: RoundResult, start: Array, count: Int[Array, " B"]) -> "TopLogprobs":
        """With the entries for the first `count` tokens of a round, written from `start` on."""
        count, size = count * self.asks, self.ids.shape[2]

        def column(index: Array) -> tuple[Array, Array]:
            return likeliest(pick(result.review.logits, result.sources[:, index] + 1), size)

        def found() -> tuple[Array, Array]:
            return columns(result.tokens.shape[1], count.max(), column)

        shape = (*result.tokens.shape, size)
        blank = jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)
        new = lax.cond(count.any(), found, lambda: blank)
        old = self.ids, self.logprobs
        return TopLogprobs(
            self.asks, *jax.tree.map(lambda a, b: write_rows(a, start, b, count), old, new)
        )
