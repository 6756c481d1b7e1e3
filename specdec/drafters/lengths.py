"""Rules for a draft model's draft length. They run inside the loop, for each row separately.

A rule may end a draft after an unlikely token, but never drops that token, because that would bias
the output of rejection sampling.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import Context, Proposal, Review, State
from specdec.drafters.adaptive.costs import Costs, Throughput
from specdec.drafters.common.acceptance import AcceptanceEstimate, depths_of
from specdec.errors import SpecdecError, set_integer, set_number
from specdec.pytrees import pytree

_MAX_ACCEPTANCE = 0.85
_LATER_WORTH = 0.75
"""A token that a further step gets right is an easy one, which the next round would get cheaply."""


@pytree
class Progress:
    """The draft of this round so far, as `go_on` sees it. In a tree, the likeliest open path."""

    length: Int[Array, " B"]
    """How many tokens deep it is. 0 before the first step."""
    confidence: Float[Array, " B"]
    """The estimated acceptance probability of its last token. 1 before the first step."""
    chance: Float[Array, " B"]
    """The estimated probability that all of it is accepted."""
    nodes: Int[Array, " B"]
    """How many draft tokens rank above those of the next step. In a chain, all of them."""
    rows: Int[Array, ""] | int | None = None
    """`Context.rows`: how many rows share the target's forward pass. None stands for all."""


@pytree
class Fixed:
    """Always drafts the full length. Other length rules subclass this, as `@pytree` classes.

    All methods are traced under `jit`. A rule's state is any pytree whose structure, shapes and
    dtypes stay the same. The drafter's `length` remains the upper limit, whatever the rule says.
    """

    def init(self, batch: int, slots: int, longest: int) -> State:
        """Builds the rule's state, once for each batch.

        Args:
            batch: The number of rows `B`. All three arguments are Python integers.
            slots: The size `N` of the drafter's proposals.
            longest: The greatest depth that the drafter can reach.

        Returns:
            The state, by default None.
        """
        return None

    def go_on(self, state: State, progress: Progress) -> Bool[Array, " B"]:
        """Decides whether to draft one more step. It is asked before the first and after each.

        Args:
            state: The rule's state, which does not change while a draft is written.
            progress: The draft so far.

        Returns:
            `[B]` True for the rows that continue. A row that stops stays stopped for this round.
            The draft model keeps running for as long as any row continues.
        """
        return progress.length >= 0

    def proposed(self, state: State, proposal: Proposal) -> State:
        """Updates the state once a round, when the draft is complete.

        Args:
            state: The rule's state.
            proposal: The drafter's own proposal, before any combinator changes it.

        Returns:
            The new state.
        """
        return state

    def observe(self, state: State, context: Context, review: Review) -> State:
        """Updates the state once a round, after verification.

        Args:
            state: What `proposed` returned.
            context: As for `Drafter.observe`.
            review: As for `Drafter.observe`.

        Returns:
            The state for the next round.
        """
        return state


@pytree
class Heuristic(Fixed):
    """Drafts 2 more tokens after a fully accepted round, or else 1 fewer, as transformers does."""

    start: int = 5

    def __post_init__(self) -> None:
        set_integer(self, "start", 1)

    def init(self, batch: int, slots: int, longest: int) -> State:
        """The state is the next draft length, the last draft's real length, and the upper limit."""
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
    """Stops after a token whose estimated acceptance probability is below `threshold`."""

    threshold: float = 0.6

    def __post_init__(self) -> None:
        set_number(self, "threshold", 0, 1)

    def go_on(self, state: State, progress: Progress) -> Bool[Array, " B"]:
        return progress.confidence >= self.threshold


@pytree
class CostAware(Fixed):
    """Drafts while the next step's expected tokens are worth its measured time.

    It learns each row's acceptance rate, stops drafting altogether when that is too low, and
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
        nodes, batch = progress.nodes, len(chance) if progress.rows is None else progress.rows
        wider = self.costs.of_pass(nodes + 1, batch) - self.costs.of_pass(nodes, batch)
        # The first step competes with plain decoding, later ones with starting a new round.
        rate = jnp.where(progress.length == 0, 1, throughput.rate / _LATER_WORTH)
        # A tree's acceptance rate counts all siblings, but the next node is only one of them.
        acceptance = jnp.minimum(estimate.acceptance, _MAX_ACCEPTANCE)
        return chance * acceptance > rate * (self.costs.draft_step + wider)

    def proposed(self, state: State, proposal: Proposal) -> State:
        estimate, throughput = state
        return estimate.expect(proposal), throughput

    def observe(self, state: State, context: Context, review: Review) -> State:
        estimate, throughput = state
        drafting = _deepest(estimate.pending) * self.costs.draft_step
        cost = drafting + self.costs.of_pass(review.proposal.count, context.rows)
        return estimate.observe(context, review), throughput.after(review.accepted + 1, cost)


def _deepest(proposal: Proposal) -> Int[Array, " B"]:
    return jnp.where(proposal.live, depths_of(proposal), 0).max(1)
