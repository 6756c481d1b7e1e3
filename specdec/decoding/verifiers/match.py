"""Verification by equality with the token that the target samples."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import ROOT, Distributions, Noise, Outcome, Proposal, Sampling, Verifier
from specdec.contracts.trees import Shape, with_root
from specdec.ops.platforms import by_platform
from specdec.ops.rows import pick
from specdec.pytrees import pytree

Choice = Callable[[Int[Array, " B"], Bool[Array, "B N"]], tuple[Array, Array]]
Descent = tuple[Outcome, Float[Array, "B N+1"]]


def descend(proposal: Proposal, choose: Choice) -> Descent:
    """Follows `choose(node, children)` from the root for as long as a child holds its token.

    Siblings may repeat, so all the nodes that spell the text so far are followed at once. `choose`
    gives a token and a number, which is returned for each node of the path.
    """
    batch, slots = proposal.tokens.shape
    if slots == 0:
        root = jnp.full(batch, ROOT)
        token, number = choose(root, proposal.live)
        return Outcome(root, token), number[:, None]
    return by_platform(
        cpu=lambda: _step_by_step(proposal, choose), gpu=lambda: _all_at_once(proposal, choose)
    )


def _step_by_step(proposal: Proposal, choose: Choice) -> Descent:
    """Chooses only at the nodes that it reaches."""
    batch, slots = proposal.tokens.shape
    root = jnp.full(batch, ROOT, jnp.int32)

    def step(carry: tuple[Descent, Array]) -> tuple[Descent, Array]:
        # `reached` marks the nodes, with the root at 0, whose path equals the tokens chosen so far.
        # Once a row has none, the token that found no match stays as its bonus token.
        (outcome, numbers), reached = carry
        children = proposal.candidates & pick(reached, proposal.parents + 1)
        token, number = choose(outcome.node, children)
        token = jnp.where(reached.any(1), token, outcome.token)
        numbers = jnp.where(reached, number[:, None], numbers)
        matches = children & (proposal.tokens == token[:, None])
        node = jnp.where(matches.any(1), matches.argmax(1), outcome.node)
        return (Outcome(node, token), numbers), with_root(matches, False)

    nothing = Outcome(root, jnp.zeros_like(root)), jnp.zeros((batch, slots + 1), jnp.float32)
    start = nothing, with_root(jnp.zeros((batch, slots), bool), True)
    return lax.while_loop(lambda carry: carry[1].any(), step, start)[0]


def _all_at_once(proposal: Proposal, choose: Choice) -> Descent:
    """Chooses at every node, and then follows the choices. Nodes count from the root at 0."""
    (batch, slots), shape = proposal.tokens.shape, Shape.of(proposal)
    nodes = jnp.broadcast_to(jnp.arange(slots + 1), (batch, slots + 1))
    reachable = ~(shape.lineage[:, 1:] & ~proposal.candidates[:, None]).any(-1)
    # A node's children include those of all nodes that spell the same text.
    follows = pick(_same_text(proposal, shape), proposal.parents + 1)
    children = reachable[:, None] & follows.swapaxes(1, 2)
    tokens, numbers = jax.vmap(choose, 1, 1)(nodes - 1, children)
    matches = children & (proposal.tokens[:, None] == tokens[..., None])
    ahead = jnp.where(matches.any(-1), matches.argmax(-1) + 1, nodes)
    for _ in range((slots - 1).bit_length()):
        ahead = pick(ahead, ahead)
    return Outcome(ahead[:, 0] - 1, pick(tokens, ahead[:, 0])), numbers


def _same_text(proposal: Proposal, shape: Shape) -> Bool[Array, "B N+1 N+1"]:
    """Which nodes have paths of equal tokens."""
    level = shape.depths[:, :, None] == shape.depths[:, None]
    if proposal.is_chain:
        return level
    clash = level[:, 1:, 1:] & (proposal.tokens[:, :, None] != proposal.tokens[:, None])
    paths = shape.lineage.astype(jnp.float32)
    return level & (paths @ clash.astype(jnp.float32) @ paths.swapaxes(1, 2) == 0)


@pytree
class Match(Verifier):
    """Accepts a draft token if the target samples it too (Daliri et al., arXiv 2408.07978).

    Drafter and target share each position's Gumbel noise. So for one seed the output is that of
    plain sampling, token for token, whatever the drafter.
    """

    exact = True
    shares_noise = True

    def verify(self, proposal: Proposal, target: Distributions, noise: Noise) -> Outcome:
        return descend(
            proposal, lambda node, _: (target.draw(node, noise), jnp.zeros_like(node, jnp.float32))
        )[0]

    def verify_with_logprobs(
        self, proposal: Proposal, target: Distributions, noise: Noise
    ) -> tuple[Outcome, Array | None]:
        def choose(node: Array, _: Array) -> tuple[Array, Array]:
            return target.sampling.drawn(target.penalized(node), noise, target.position(node))

        # A subclass of either may draw in a way of its own.
        if type(self).verify is not Match.verify or type(target.sampling) is not Sampling:
            return super().verify_with_logprobs(proposal, target, noise)
        return descend(proposal, choose)


@pytree
class MatchGreedy(Match):
    """Samples from the target and matches a greedy draft.

    The output is that of plain sampling, as with `Match`. A draft token's acceptance probability is
    only its probability under the target, so acceptance falls as the temperature rises.
    """

    def draft_sampling(self, sampling: Sampling) -> Sampling:
        return dataclasses.replace(sampling, temperature=0.0)
