"""Rules for how long a draft model keeps drafting. They run inside the loop, row by row.

A rule may end a draft after an unlikely token, but never drops that token: under the rejection
rules that would bias the output.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import Context, Proposal, Review, State
from specdec.drafters.adaptive.costs import Costs, Throughput
from specdec.drafters.common.acceptance import AcceptanceEstimate, depths_of
from specdec.errors import SpecdecError, set_integer, set_number
from specdec.pytrees import pytree

_MAX_ACCEPTANCE = 0.85


@pytree
class Progress:
    """A draft so far."""

    length: Int[Array, " B"]
    confidence: Float[Array, " B"]
    """The estimated chance of its last step. 1 before the first."""
    chance: Float[Array, " B"]
    """The estimated chance that all of it is accepted."""
    nodes: Int[Array, " B"]
    """The guesses that rank above those of the next step. In a chain, all of them."""


@pytree
class Fixed:
    """Always drafts the full length. Other rules subclass this."""

    def init(self, batch: int, slots: int, longest: int) -> State:
        return None

    def go_on(self, state: State, progress: Progress) -> Bool[Array, " B"]:
        """Whether to draft one more step."""
        return progress.length >= 0

    def proposed(self, state: State, proposal: Proposal) -> State:
        return state

    def observe(self, state: State, context: Context, review: Review) -> State:
        return state


@pytree
class Heuristic(Fixed):
    """The rule of transformers' assisted generation: 2 more after a clean round, else 1 fewer."""

    start: int = 5

    def __post_init__(self) -> None:
        set_integer(self, "start", 1)

    def init(self, batch: int, slots: int, longest: int) -> State:
        most = jnp.full(batch, longest, jnp.int32)
        return jnp.minimum(most, self.start), jnp.zeros_like(most), most

    def go_on(self, state: State, progress: Progress) -> Bool[Array, " B"]:
        length, _, _ = state
        return progress.length < length

    def proposed(self, state: State, proposal: Proposal) -> State:
        length, _, most = state
        return length, _deepest(proposal), most

    def observe(self, state: State, context: Context, review: Review) -> State:
        length, drafted, most = state
        change = jnp.where(review.accepted >= drafted, 2, -1) * (drafted > 0)
        return jnp.clip(length + change, 1, most), drafted, most


@pytree
class Confidence(Fixed):
    """Stops after a token whose estimated chance of acceptance is below `threshold`."""

    threshold: float = 0.6

    def __post_init__(self) -> None:
        set_number(self, "threshold", 0, 1)

    def go_on(self, state: State, progress: Progress) -> Bool[Array, " B"]:
        return progress.confidence >= self.threshold


@pytree
class CostAware(Fixed):
    """Drafts while the next step's expected tokens are worth its measured time.

    It learns each row's acceptance as it goes, stops drafting altogether when that is too low, and
    tries again now and then.
    """

    costs: Costs

    def __post_init__(self) -> None:
        if not isinstance(self.costs, Costs):
            raise SpecdecError("CostAware needs the result of Costs.measure(target, draft).")

    def init(self, batch: int, slots: int, longest: int) -> State:
        return AcceptanceEstimate.start(batch, slots), Throughput.start(batch)

    def go_on(self, state: State, progress: Progress) -> Bool[Array, " B"]:
        estimate, throughput = state
        chance = progress.chance * jnp.minimum(estimate.factor, 1) ** progress.length
        nodes, batch = progress.nodes, len(chance)
        wider = self.costs.of_pass(nodes + 1, batch) - self.costs.of_pass(nodes, batch)
        # The first step competes with plain decoding, later ones with starting a new round.
        rate = jnp.where(progress.length == 0, 1, throughput.rate)
        # A tree's acceptance counts all siblings, but the next node is only one of them.
        acceptance = jnp.minimum(estimate.acceptance, _MAX_ACCEPTANCE)
        return chance * acceptance > rate * (self.costs.draft_step + wider)

    def proposed(self, state: State, proposal: Proposal) -> State:
        estimate, throughput = state
        return estimate.expect(proposal), throughput

    def observe(self, state: State, context: Context, review: Review) -> State:
        estimate, throughput = state
        drafting = _deepest(estimate.pending) * self.costs.draft_step
        cost = drafting + self.costs.of_pass(review.proposal.count, len(drafting))
        return estimate.observe(context, review), throughput.after(review.accepted + 1, cost)


def _deepest(proposal: Proposal) -> Int[Array, " B"]:
    return jnp.where(proposal.live, depths_of(proposal), 0).max(1)
