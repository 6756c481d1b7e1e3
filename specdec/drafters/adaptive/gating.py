"""Pausing a head while its draft tokens do not pay for their time."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from specdec.contracts import Context, DrafterWrapper, Proposal, Review, State
from specdec.drafters.adaptive.costs import Costs
from specdec.drafters.common.acceptance import AcceptanceEstimate
from specdec.pytrees import pytree


def best_speedup(
    acceptance: Float[Array, " B"], depth: int, costs: Costs, batch: int | Array
) -> Float[Array, " B"]:
    """Of a chain cut to its best length, where `costs.draft_step` is a whole round's drafting."""
    lengths = jnp.arange(depth + 1)
    tokens = jnp.cumsum(acceptance[:, None] ** lengths, 1)
    return (tokens / (costs.draft_step + costs.of_pass(lengths, batch))).max(1)


@pytree
class Gated(DrafterWrapper):
    """Asks `drafter` only in the rows where its recent acceptance beats plain decoding.

    The estimate returns to its prior while a row is paused, so the row tries again now and then.
    """

    costs: Costs

    def init(self, context: Context) -> State:
        return self.drafter.init(context), AcceptanceEstimate.start(len(context.room), self.slots)

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        inner, estimate = state
        pays = best_speedup(estimate.acceptance, self.depth, self.costs, context.rows) > 1
        asked = dataclasses.replace(context, room=context.room * pays)
        proposal, inner = self.drafter.propose(inner, asked)
        proposal = dataclasses.replace(proposal, count=proposal.count * (asked.room > 0))
        return proposal, (inner, estimate.expect(proposal))

    def observe(self, state: State, context: Context, review: Review) -> State:
        inner, estimate = state
        return self.drafter.observe(inner, context, review), estimate.observe(context, review)
