"""Lookahead decoding."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from specdec.contracts import MOST_SLOTS, ROOT, Context, Drafter, Proposal, Review
from specdec.drafters.jacobi import tokens_from_prompt
from specdec.errors import check_integer, set_integer
from specdec.ops.reductions import first_argmax
from specdec.ops.rows import pick, write_rows
from specdec.pytrees import pytree, static

_POOL = 2048
_ACCEPTANCE = 0.25


@pytree
class _Window:
    levels: Int[Array, "B levels W"]
    """The last Jacobi iterates, oldest first. Each column grows into an n-gram."""
    pool: Int[Array, "B pool n"]
    stamps: Int[Array, "B pool"]
    """When each n-gram was last seen; 0 marks an empty place."""


@pytree
class Lookahead(Drafter):
    """A Jacobi window that feeds a pool of n-grams (Fu et al., arXiv 2402.02057).

    Each pass scores `(window + guesses) * (ngram - 1)` tokens, so it needs spare compute.

    Attributes:
        window: Positions that the Jacobi iteration looks ahead.
        ngram: The length of the n-grams.
        guesses: The most pooled n-grams to verify in a round.
    """

    window: int = static(default=4)
    ngram: int = static(default=3)
    guesses: int = static(default=3)

    def __post_init__(self) -> None:
        set_integer(self, "window", 1)
        set_integer(self, "ngram", 2)
        set_integer(self, "guesses", 1)
        check_integer("(window + guesses) * (ngram - 1)", self.slots, 1, MOST_SLOTS)

    @property
    def slots(self) -> int:
        return (self.window + self.guesses) * self.depth

    @property
    def depth(self) -> int:
        return self.ngram - 1

    def init(self, context: Context) -> _Window:
        levels = tokens_from_prompt(context, self._window_slots).reshape(
            -1, self.depth, self.window
        )
        pool = jnp.full((levels.shape[0], _POOL, self.ngram), -1, jnp.int32)
        return _Window(levels, pool, jnp.zeros(pool.shape[:2], jnp.int32))

    def propose(self, state: _Window, context: Context) -> tuple[Proposal, _Window]:
        batch = state.levels.shape[0]
        # Of the n-grams that start with the root, take the latest. Their other tokens are the
        # draft.
        fitting = jnp.where(state.pool[:, :, 0] == context.history.last(1), state.stamps, 0)
        stamps, latest = lax.top_k(jnp.float32(fitting), self.guesses)
        ngrams = pick(state.pool, latest)[:, :, 1:]
        tokens = jnp.concatenate([state.levels.reshape(batch, -1), ngrams.reshape(batch, -1)], 1)

        # The first slots hold the window, level by level, and are only scored. Its oldest level is
        # a chain from the root, and each later token is a child of the one a level earlier,
        # `window` slots back. Then come the n-grams, each a chain of `depth` slots from the root.
        slot = np.arange(self.slots)
        in_window, step = slot < self._window_slots, (slot - self._window_slots) % self.depth
        parents = np.where(in_window & (slot >= self.window), slot - self.window, slot - 1)
        parents = np.where(~in_window & (step == 0), ROOT, parents)
        probs = np.where(in_window, 0, _ACCEPTANCE ** (step + 1)).astype(np.float32)
        proposal = Proposal(
            tokens,
            jnp.broadcast_to(parents, tokens.shape),
            self._window_slots + self.depth * (stamps > 0).sum(1),
            chances=jnp.broadcast_to(probs, tokens.shape),
            score_only=jnp.broadcast_to(in_window, tokens.shape),
        )
        return proposal, state

    def observe(self, state: _Window, context: Context, review: Review) -> _Window:
        # The predictions after the newest level complete an n-gram in each column. The window then
        # drops its oldest level, except in columns that a combinator left unscored.
        tips = review.slots[:, self._window_slots - self.window : self._window_slots]
        newest = first_argmax(pick(review.logits, tips + 1))
        columns = jnp.concatenate([state.levels, newest[:, None]], 1)

        def remember(column: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            """Refreshes the n-gram if it is pooled, or else replaces the stalest."""
            pool, stamps = carry
            ngram = columns[:, :, column]
            place = jnp.where((pool == ngram[:, None]).all(-1), -1, stamps).argmin(1)
            scored = tips[:, column] >= 0
            stamps = write_rows(stamps, place, stamps.max(1, keepdims=True) + 1, scored)
            return write_rows(pool, place, ngram[:, None], scored), stamps

        pool, stamps = lax.fori_loop(0, self.window, remember, (state.pool, state.stamps))
        return _Window(jnp.where(tips[:, None] >= 0, columns[:, 1:], state.levels), pool, stamps)

    @property
    def _window_slots(self) -> int:
        return self.window * self.depth
