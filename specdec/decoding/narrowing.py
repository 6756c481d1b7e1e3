"""Cutting proposals to the slots that a batch of so many rows can afford."""

import dataclasses

import jax.numpy as jnp

from specdec.contracts import Context, Drafter, DrafterWrapper, Proposal, Review, State
from specdec.decoding.rounds import Plain, admit
from specdec.pytrees import pytree, static


def narrowed(drafter: Drafter, rows: int) -> Drafter:
    """A drafter with the same state, and `drafter.slots_for(rows)` slots."""
    width = drafter.slots_for(rows)
    if width >= drafter.slots:
        return drafter
    return _Leading(drafter, width) if width > 0 else Plain()


@pytree
class _Leading(DrafterWrapper):
    """Parents precede their children, so the leading slots are a tree."""

    width: int = static()

    @property
    def slots(self) -> int:
        return self.width

    @property
    def depth(self) -> int:
        return min(self.drafter.depth, self.width)

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        proposal, state = self.drafter.propose(state, context)
        proposal = admit(self.drafter, proposal, context)[0]
        arrays = {name: x for name, x in vars(proposal).items() if getattr(x, "ndim", 0) > 1}
        cut = {name: x[:, : self.width] for name, x in arrays.items()}
        count = jnp.minimum(proposal.count, self.width)
        return dataclasses.replace(proposal, count=count, head_start=None, **cut), state

    def observe(self, state: State, context: Context, review: Review) -> State:
        missing = (0, 0), (0, self.drafter.slots - self.width)
        slots = jnp.pad(review.slots, missing, constant_values=-1)
        return self.drafter.observe(state, context, dataclasses.replace(review, slots=slots))
