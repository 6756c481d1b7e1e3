"""Saves passes of a draft model by scoring copied text ahead of the node that it expands.

When the draft's next choice is the copied token, its logits are already there. The tree is the
same as without a scout.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import Context, History, Model, Proposal, Shape
from specdec.drafters.common.draft_cache import DraftCache
from specdec.drafters.common.tree_growth import Frontier
from specdec.drafters.lookup import Lookup
from specdec.ops.rows import pick, write_rows
from specdec.pytrees import pytree

_LEAST_CHANCE = 0.1


@pytree
class Scout:
    """A draft's cache, and a chain of `C` copied tokens that it has scored below the last node."""

    draft_cache: DraftCache
    tokens: Int[Array, "B C"]
    logits: Float[Array, "B C V"]
    first_slot: Int[Array, " B"]
    count: Int[Array, " B"]
    taken: Int[Array, " B"]

    @classmethod
    def at_root(
        cls, model: Model, draft_cache: DraftCache, context: Context, copies: int, limit: Array
    ) -> tuple[Float[Array, "B 1 V"], "Scout"]:
        """Scores the root in the rows that may draft `limit` levels, if that is any."""
        copy = _copied(context, context.history, copies, limit - 1)
        scores, draft_cache = draft_cache.score(
            model, context.history, copy, Shape.of(copy), limit > 0
        )
        ahead = copy.tokens, scores.logits[:, 1:], draft_cache.used - copy.count, copy.count
        return scores.logits[:, :1], cls(draft_cache, *ahead, 0 * limit)

    def knows(self, frontier: Frontier) -> Bool[Array, " B"]:
        """The rows whose whole frontier is the next copied token."""
        if self.tokens.shape[1] == 0:
            return jnp.zeros(frontier.count.shape, bool)
        is_next = frontier.tokens[:, 0] == pick(self.tokens, self.taken)
        return (frontier.count == 1) & (self.taken < self.count) & is_next

    def score(
        self,
        model: Model,
        context: Context,
        frontier: Frontier,
        parents: Int[Array, "B W"],
        path: Int[Array, "B D"],
        limit: Int[Array, " B"],
    ) -> tuple[Float[Array, "B W V"], Int[Array, "B W"], "Scout"]:
        """The frontier's logits and slots. `path` leads from the root to its first node."""
        history, used, known = context.history, self.draft_cache.used, self.knows(frontier)
        beam, copies = parents.shape[1], self.tokens.shape[1]
        levels = frontier.depth + 0 * used
        text = write_rows(history.tokens, history.length, path, levels)
        room = ((frontier.count == 1) & ~known) * (limit - 1 - levels)
        copy = _copied(context, History(text, history.length + levels), copies, room)

        # A copy follows a lone node, so it can take the places of the rest of the beam.
        column = jnp.arange(max(beam, 1 + copies))[None]
        is_copy = (column > 0) & (copy.count > 0)[:, None]
        tokens = pick(
            jnp.concatenate([frontier.tokens, copy.tokens], 1), column + is_copy * (beam - 1)
        )
        scores, draft_cache = self.draft_cache.extend(
            model,
            tokens,
            jnp.where(is_copy, used[:, None] + column - 1, pick(parents, column)),
            (history.length - 1 - self.draft_cache.committed + levels)[:, None] + is_copy * column,
            ~known * frontier.count + copy.count,
        )
        logits, slots = scores.logits[:, :beam], used[:, None] + jnp.arange(beam)
        if copies == 0:
            return logits, slots, dataclasses.replace(self, draft_cache=draft_cache)

        def either(old: Array, new: Array) -> Array:
            return jnp.where(jnp.expand_dims(known, range(1, new.ndim)), old, new)

        scout = Scout(
            draft_cache,
            either(self.tokens, copy.tokens),
            either(self.logits, scores.logits[:, 1 : 1 + copies]),
            either(self.first_slot, used + 1),
            either(self.count, copy.count),
            known * (self.taken + 1),
        )
        stored = pick(self.logits, self.taken[:, None]), (self.first_slot + self.taken)[:, None]
        return either(stored[0], logits), either(stored[1], slots), scout


def _copied(context: Context, history: History, copies: int, room: Int[Array, " B"]) -> Proposal:
    if copies == 0:
        return Proposal.chain(history.tokens[:, :0])
    copy, _ = Lookup(copies).propose(None, dataclasses.replace(context, history=history))
    assert copy.chances is not None
    likely = (copy.live & (copy.chances > _LEAST_CHANCE)).sum(1, dtype=jnp.int32)
    return Proposal.chain(copy.tokens, jnp.clip(room, 0, likely))
