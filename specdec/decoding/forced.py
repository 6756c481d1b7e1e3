"""Drafting what takes no forward pass: text that a constraint forces, and the host's hints."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import Context, Drafter, DrafterWrapper, Proposal, Review, State
from specdec.decoding.prefill import chunk_size
from specdec.decoding.rounds import admit
from specdec.models.devices import device_facts
from specdec.ops.rows import select
from specdec.pytrees import pytree, static

_LENGTH = 6
"""The most forced tokens a round when there is no drafter."""


@pytree
class Hints:
    """What the host says about the next round's proposals."""

    tokens: Int[Array, "B K"]
    """A chain to draft, and then -1. `K` may be 0."""
    is_sure: Bool[Array, " B"]
    """The rows whose chain replaces the drafter's, however short it is."""
    is_off: Bool[Array, " B"]
    """The rows that draft nothing."""


def with_free_drafts(
    drafter: Drafter, context: Context, hints: Hints | None, usual: Array, may_widen: bool
) -> Drafter:
    """The drafter for one round. `usual` is how many draft tokens a row's rounds have accepted."""
    wanted = hints.tokens.shape[1] if hints else 0
    # Wider passes must not slow down the rounds in which nothing is forced.
    if context.processors.can_force and not drafter.slots:
        is_cheap = context.target.skips_dead_tokens or device_facts().ridge > 4 * _LENGTH
        wanted = max(wanted, _LENGTH * is_cheap)
    # The KV cache has tentative slots for a chunk of the prompt, whatever the drafter.
    wanted = min(wanted * may_widen, chunk_size(context.history.tokens.shape[1]) - 1)
    length = max(wanted, min(drafter.depth, drafter.slots))
    if not length or not (hints or context.processors.can_force):
        return drafter
    return _FreeFirst(drafter, hints, usual, length)


@pytree
class _FreeFirst(DrafterWrapper):
    """Skips a drafter in the rows whose free tokens are about as many as a round accepts.

    The choice is made before the drafter draws anything, which keeps rejection sampling exact.
    """

    hints: Hints | None
    usual: Float[Array, " B"]
    length: int = static()

    @property
    def slots(self) -> int:
        return max(self.drafter.slots, self.length)

    @property
    def depth(self) -> int:
        return max(self.drafter.depth, self.length)

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        is_off = self.hints.is_off if self.hints else jnp.zeros(len(context.room), bool)
        tokens = self._free_tokens(context)
        # The last token that a row has room for will be the bonus token.
        count = jnp.clip(context.room - 1, 0, (tokens >= 0).sum(1)) * ~is_off
        if not self.drafter.slots:
            after = self.drafter.propose(state, context)[1]
            return Proposal.chain(jnp.maximum(tokens, 0), count), (after, jnp.zeros_like(is_off))
        is_sure = self.hints.is_sure if self.hints else False
        skips = is_off | ((count > 0) & ((count + 1 > self.usual) | is_sure))
        own, after = self._own(state, context, skips)
        if own.head_start is not None and not (self.hints and self.hints.tokens.shape[1]):
            # Work in the target's KV cache holds only for the drafter's own tokens, in every row.
            own, after = self._own(state, context, is_off)
            return own, (after, is_off)
        free = Proposal.chain(_padded(jnp.maximum(tokens, 0), self.slots), count)
        return _mixed(skips, free, own), (after, skips)

    def observe(self, state: State, context: Context, review: Review) -> State:
        own, skipped = state
        slots = jnp.where(skipped[:, None], -1, review.slots[:, : self.drafter.slots])
        return self.drafter.observe(own, context, dataclasses.replace(review, slots=slots))

    def _own(self, state: State, context: Context, skips: Array) -> tuple[Proposal, State]:
        asked = dataclasses.replace(context, room=jnp.where(skips, 0, context.room))
        own, after = self.drafter.propose(state, asked)
        return admit(self.drafter, own, asked)[0], after

    def _free_tokens(self, context: Context) -> Int[Array, "B length"]:
        """The hint, unless the forced text is longer or begins otherwise."""
        blank = jnp.full((len(context.room), self.length), -1, jnp.int32)
        forced = context.processors.forced(self.length) if context.processors.can_force else blank
        if self.hints is None or not self.hints.tokens.shape[1]:
            return forced
        hinted = jnp.concatenate([self.hints.tokens, blank], 1)[:, : self.length]
        agrees = (forced[:, 0] < 0) | (forced[:, 0] == hinted[:, 0])
        return select(agrees & ((hinted >= 0).sum(1) > (forced >= 0).sum(1)), hinted, forced)


def _padded(x: Array, slots: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, slots - x.shape[1])] + [(0, 0)] * (x.ndim - 2))


def _mixed(is_free: Bool[Array, " B"], free: Proposal, own: Proposal) -> Proposal:
    fields = {"tokens": free.tokens, "parents": free.parents}
    if own.log_probs is not None:
        is_token = free.tokens[..., None] == jnp.arange(own.log_probs.shape[-1])
        fields["log_probs"] = jnp.where(is_token, 0.0, -jnp.inf)
    if own.chances is not None:
        fields["chances"] = jnp.ones(free.tokens.shape, own.chances.dtype)
    if own.score_only is not None:
        fields["score_only"] = jnp.zeros(free.tokens.shape, bool)
    mixed = {
        name: select(is_free, new, _padded(getattr(own, name), new.shape[1]))
        for name, new in fields.items()
    }
    count = jnp.where(is_free, free.count, own.count)
    return dataclasses.replace(own, count=count, head_start=None, **mixed)  # type: ignore[arg-type]
