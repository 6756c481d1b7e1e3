"""Drafting the text that a constraint forces, which takes no forward pass."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import Context, Drafter, DrafterWrapper, Proposal, Review, State
from specdec.decoding.prefill import chunk_size
from specdec.decoding.rounds import Plain, check_shapes
from specdec.models.devices import device_facts
from specdec.ops.rows import select
from specdec.pytrees import pytree, static

_LENGTH = 6
"""The most forced tokens a round when there is no drafter."""


def with_forced_text(
    drafter: Drafter, context: Context, written: Int[Array, " B"], rounds: Int[Array, " B"]
) -> Drafter:
    """The drafter for one round, given each row's tokens and rounds so far."""
    if not context.processors.can_force:
        return drafter
    if type(drafter) is not Plain:
        usual = (written - rounds) / jnp.maximum(rounds, 1)
        return _ForcedFirst(drafter, usual) if drafter.depth else drafter
    # Wider passes must not slow down the rounds in which nothing is forced.
    if not (context.target.skips_dead_tokens or device_facts().ridge > 4 * _LENGTH):
        return drafter
    # The KV cache has tentative slots for a chunk of the prompt, whatever the drafter.
    length = min(_LENGTH, chunk_size(context.history.tokens.shape[1]) - 1)
    return _Forced(length) if length else drafter


def _forced_chain(context: Context, length: int, slots: int) -> Proposal:
    tokens = context.processors.forced(length)
    # The last token that a row has room for will be the bonus token.
    count = jnp.clip(context.room - 1, 0, (tokens >= 0).sum(1))
    return Proposal.chain(jnp.pad(jnp.maximum(tokens, 0), ((0, 0), (0, slots - length))), count)


@pytree
class _Forced(Drafter):
    """Forced bytes allow several tokenizations, so these draft tokens are verified like any."""

    length: int = static()

    branches = False

    @property
    def slots(self) -> int:
        return self.length

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        return _forced_chain(context, self.length, self.length), state


@pytree
class _ForcedFirst(DrafterWrapper):
    """Skips a drafter in the rows whose forced text is about as long as what a round accepts.

    The choice is made before the drafter draws anything, which keeps rejection sampling exact.
    """

    usual: Float[Array, " B"]
    """How many draft tokens each row's rounds have accepted on average."""

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        forced = _forced_chain(context, min(self.depth, self.slots), self.slots)
        skips = (forced.count > 0) & (forced.count + 1 > self.usual)
        asked = dataclasses.replace(context, room=jnp.where(skips, 0, context.room))
        own, after = self.drafter.propose(state, asked)
        check_shapes(self.drafter, own, asked)
        if own.head_start is not None:
            # Work in the target's KV cache holds only for the drafter's own tokens, in every row.
            own, after = self.drafter.propose(state, context)
            return own, (after, jnp.zeros_like(skips))
        return _mixed(skips, forced, own), (after, skips)

    def observe(self, state: State, context: Context, review: Review) -> State:
        own, skipped = state
        review = dataclasses.replace(review, slots=jnp.where(skipped[:, None], -1, review.slots))
        return self.drafter.observe(own, context, review)


def _mixed(is_forced: Bool[Array, " B"], forced: Proposal, own: Proposal) -> Proposal:
    fields = {"tokens": forced.tokens, "parents": forced.parents, "count": forced.count}
    if own.log_probs is not None:
        is_token = forced.tokens[..., None] == jnp.arange(own.log_probs.shape[-1])
        fields["log_probs"] = jnp.where(is_token, 0.0, -jnp.inf)
    if own.chances is not None:
        fields["chances"] = jnp.ones_like(own.chances)
    if own.score_only is not None:
        fields["score_only"] = jnp.zeros_like(own.score_only)
    mixed = {name: select(is_forced, new, getattr(own, name)) for name, new in fields.items()}
    return dataclasses.replace(own, **mixed)  # type: ignore[arg-type]
