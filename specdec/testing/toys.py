"""A model whose distributions are known exactly."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specdec.contracts import Cache, Model, Nodes, Scores
from specdec.pytrees import pytree


@pytree
class TableModel(Model):
    """Logits are `table[position % P, token]`, for the position and the id of the last token.

    Axes of size 1 are ignored: a table of shape `[1, 1, V]` is a unigram model and one of shape
    `[1, V, V]` a bigram model.
    """

    table: Float[Array, "P V V"]

    @classmethod
    def repetitive(cls, vocab_size: int = 32, period: int = 6) -> "TableModel":
        """Mostly counts from 0 to `period - 1` again and again, which any method can draft."""
        table = np.random.default_rng(0).normal(0, 0.5, (period, vocab_size, vocab_size))
        table[np.arange(period), :, (np.arange(period) + 1) % period] += 6
        return cls(jnp.asarray(table, jnp.float32))

    @property
    def vocab_size(self) -> int:
        return self.table.shape[-1]

    def init_cache(self, batch: int, capacity: int, slots: int) -> Cache:
        return None

    def extend(
        self, cache: Cache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, Cache]:
        table = jnp.asarray(self.table, jnp.float32)
        return Scores(table[nodes.positions % table.shape[0], nodes.tokens % table.shape[1]]), cache

    def commit(self, cache: Cache, count: Array, path: Array | None = None) -> Cache:
        return cache
