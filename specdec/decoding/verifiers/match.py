"""Acceptance on equality."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specdec.contracts import ROOT, Distributions, Noise, Outcome, Proposal, Sampling, Verifier
from specdec.contracts.trees import with_root
from specdec.ops.rows import pick
from specdec.pytrees import pytree

Choice = Callable[[Int[Array, " B"], Bool[Array, "B N"]], Int[Array, " B"]]


def descend(proposal: Proposal, choose: Choice) -> Outcome:
    """Follows `choose(node, children)` from the root for as long as a child holds its token.

    Siblings may repeat, so all the nodes that spell the text so far are followed at once.
    """
    batch, slots = proposal.tokens.shape
    root = jnp.full(batch, ROOT)
    if slots == 0:
        return Outcome(root, choose(root, proposal.live))

    def step(carry: tuple[Outcome, Array]) -> tuple[Outcome, Array]:
        outcome, reached = carry
        children = proposal.candidates & pick(reached, proposal.parents + 1)
        token = jnp.where(reached.any(1), choose(outcome.node, children), outcome.token)
        matches = children & (proposal.tokens == token[:, None])
        node = jnp.where(matches.any(1), matches.argmax(1), outcome.node)
        return Outcome(node, token), with_root(matches, False)

    start = Outcome(root, jnp.zeros_like(root)), with_root(jnp.zeros((batch, slots), bool), True)
    return lax.while_loop(lambda carry: carry[1].any(), step, start)[0]


@pytree
class Match(Verifier):
    """Accepts a guess if it is the token that the target draws (Daliri et al., arXiv 2408.07978).

    Drafter and target share each position's Gumbel noise. So for one seed the output is plain
    sampling's, token for token, whatever the drafter.
    """

    exact = True
    shares_noise = True

    def verify(self, proposal: Proposal, target: Distributions, noise: Noise) -> Outcome:
        return descend(proposal, lambda node, _: target.draw(node, noise))


@pytree
class MatchGreedy(Match):
    """Samples from the target and matches a greedy draft.

    The output is plain sampling's, as with `Match`. A guess is accepted only with the probability
    that the target gives it, so it loses more as the temperature rises.
    """

    def draft_sampling(self, sampling: Sampling) -> Sampling:
        return dataclasses.replace(sampling, temperature=0.0)
