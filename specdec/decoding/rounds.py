"""One round: propose, score, verify. The loop and nested draft models both run it."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.contracts import (
    ROOT,
    Context,
    Distributions,
    Drafter,
    Drawing,
    Proposal,
    Review,
    Sampling,
    Scores,
    Shape,
    State,
    Verifier,
)
from specdec.contracts.trees import with_root
from specdec.errors import SpecdecError
from specdec.ops.rows import pick
from specdec.pytrees import pytree

_Carry = TypeVar("_Carry")
_DRAFTING, _VERIFYING, _SCORING = 0, 1, 2


@pytree
class Plain(Drafter):
    """The empty proposal, which makes the loop decode one token a round."""

    slots = 0

    branches = False

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        return Proposal.chain(context.history.tokens[:, :0]), state


@pytree
class RoundResult:
    """A round's result. The first `review.accepted + 1` entries of each array are real."""

    review: Review
    tokens: Int[Array, "B D+1"]
    """The accepted draft tokens, and then the bonus token."""
    sources: Int[Array, "B D+1"]
    """The node whose logits predicted each token: `ROOT`, and then the accepted slots."""
    sampled_logprobs: Float[Array, "B D+1"] | None = None
    """Of `tokens`, if the verifier has found them."""


def run_round(
    drafter: Drafter,
    state: State,
    context: Context,
    verifier: Verifier,
    sampling: Sampling,
    score: Callable[[Proposal, Shape, Drawing], tuple[Scores, _Carry]],
) -> tuple[RoundResult, State, _Carry]:
    """Runs a round. `score` runs the model on the root and the proposal, in that order."""
    drafting = dataclasses.replace(context, noise=context.noise.fork(_DRAFTING))
    proposal, state = drafter.propose(state, drafting)
    proposal, shape = admit(drafter, proposal, context)
    drawing = Drawing(context.history, sampling, context.noise.fork(_SCORING))
    scores, carry = score(proposal, shape, drawing)
    proposal = dataclasses.replace(proposal, head_start=None)
    logits = scores.logits.astype(jnp.float32)
    target = Distributions(
        logits, proposal.tokens, shape, context.history, sampling, context.processors
    )
    outcome, by_node = verifier.verify_with_logprobs(
        proposal, target, context.noise.fork(_VERIFYING)
    )

    path = shape.path(outcome.node, drafter.depth)
    accepted = pick(shape.depths, outcome.node + 1)
    # The path gets one more column, for a bonus token after `depth` accepted tokens. With the root
    # in front, there is an entry to pick even if the proposal has no slots.
    drafted = pick(with_root(proposal.tokens, 0), jnp.pad(path, ((0, 0), (0, 1))) + 1)
    is_draft = jnp.arange(drafter.depth + 1) < accepted[:, None]
    tokens = jnp.where(is_draft, drafted, outcome.token[:, None])
    slots = jnp.where(proposal.live, jnp.arange(drafter.slots), -1)
    review = Review(proposal, slots, path, accepted, target, scores.taps)
    sources = with_root(path, ROOT)
    sampled = None if by_node is None else pick(by_node, sources + 1)
    return RoundResult(review, tokens, sources, sampled), state, carry


def admit(drafter: Drafter, proposal: Proposal, context: Context) -> tuple[Proposal, Shape]:
    """Checks a proposal's shapes and clips its values, so that no drafter can corrupt a cache."""
    check_shapes(drafter, proposal, context)
    # The highest parent that each slot may have is the slot before it.
    before = jnp.arange(drafter.slots) - 1
    parents = before if proposal.is_chain else jnp.clip(proposal.parents, ROOT, before)
    proposal = dataclasses.replace(
        proposal,
        tokens=jnp.clip(proposal.tokens, 0, context.target.vocab_size - 1).astype(jnp.int32),
        parents=jnp.broadcast_to(parents, proposal.tokens.shape).astype(jnp.int32),
        count=jnp.clip(proposal.count, 0, drafter.slots * (context.room > 0)).astype(jnp.int32),
    )
    shape = Shape.of(proposal)
    # A round's arrays have room for a path of `depth` tokens, so deeper nodes are only scored.
    if drafter.depth < drafter.slots:
        barred = ~proposal.candidates | (shape.depths[:, 1:] > drafter.depth)
        proposal = dataclasses.replace(proposal, score_only=barred)
    return proposal, shape


def check_shapes(drafter: Drafter, proposal: Proposal, context: Context) -> None:
    import chex  # A launch whose programs are kept traces nothing, and is spared this import.

    name = type(drafter).__name__
    if not isinstance(proposal, Proposal):
        raise SpecdecError(f"{name}.propose must return a Proposal and its state.")
    if not (drafter.branches or proposal.is_chain):
        raise SpecdecError(f"{name} says that it never branches, so it must use Proposal.chain.")
    nodes = (context.room.shape[0], drafter.slots)
    expected = {
        "tokens": nodes,
        "parents": nodes,
        "count": nodes[:1],
        "log_probs": (*nodes, context.target.vocab_size),
        "chances": nodes,
        "score_only": nodes,
    }
    for field, shape in expected.items():
        try:
            if getattr(proposal, field) is not None:
                chex.assert_shape(getattr(proposal, field), shape)
                if field in ("tokens", "parents", "count"):
                    chex.assert_type(getattr(proposal, field), int)
        except AssertionError as error:
            raise SpecdecError(
                f"{name} has {drafter.slots} slots, so its proposal's `{field}` must have shape "
                f"{shape}, and indices must be integers. {error}"
            ) from None
