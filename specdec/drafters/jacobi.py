"""Jacobi decoding: parallel fixed-point iteration on the target itself."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specdec.contracts import MOST_SLOTS, Context, Drafter, Proposal, Review, Sampling
from specdec.errors import set_integer
from specdec.ops.rows import pick, write_rows
from specdec.pytrees import pytree, static

_ACCEPTANCE = 0.15


def tokens_from_prompt(context: Context, size: int) -> Int[Array, "B size"]:
    """Random tokens of the prompt, to start the iteration. An entry does not depend on `size`."""
    history = context.history
    places = context.noise.uniform(size) * history.length[:, None]
    return pick(history.tokens, places.astype(jnp.int32))


@pytree
class _Iterate:
    """The latest prediction for every position. It is indexed as the history is."""

    predicted: Int[Array, "B C"]
    held: Bool[Array, "B C"]
    """Marks the predictions that the last pass left unchanged."""
    prompt_length: Int[Array, " B"]
    rounds: Int[Array, " B"]
    counts: dict[str, Array]
    record: dict[str, Array]


@pytree
class Jacobi(Drafter):
    """Proposes the target's own predictions from its last pass (Santilli et al., 2023).

    With shared noise a sampled text is a fixed point too, so this samples exactly. A model that
    was not trained for it gains little.

    `result.stats.drafter` holds `fast_forwarded`, the accepted draft tokens, and `stationary`,
    those of them that had already been right, behind a wrong token, a pass earlier.

    Attributes:
        block: Positions predicted in one pass.
        sliding: If off, a block is finished before the next begins, as in CLLM's trajectories.
        record: Also report `trajectory[r]`, the block as it went into round `r`, and `starts[r]`,
            the block's place in the output. Entries past `stats.rounds` are -1.
    """

    block: int = static(default=8)
    sliding: bool = static(default=True)
    record: bool = static(default=False)

    branches = False

    def __post_init__(self) -> None:
        set_integer(self, "block", 1, MOST_SLOTS)

    @property
    def slots(self) -> int:
        # The block's last position is predicted, but no prediction in the block depends on it.
        return self.block - 1

    def init(self, context: Context) -> _Iterate:
        batch, capacity = context.history.tokens.shape
        zeros = jnp.zeros(batch, jnp.int32)
        record = {}
        if self.record:
            record["trajectory"] = jnp.full((batch, capacity, self.block), -1, jnp.int32)
            record["starts"] = jnp.full((batch, capacity), -1, jnp.int32)
        predicted = tokens_from_prompt(context, capacity + self.block)
        counts = {"fast_forwarded": zeros, "stationary": zeros}
        held = jnp.zeros(predicted.shape, bool)
        return _Iterate(predicted, held, context.history.length, zeros, counts, record)

    def propose(self, state: _Iterate, context: Context) -> tuple[Proposal, _Iterate]:
        history, active = context.history, (context.room > 0).astype(jnp.int32)
        # How much of the current block is already text. A sliding block starts at the text's end.
        done = (history.length - state.prompt_length) % (1 if self.sliding else self.block)
        if self.record:
            start = history.length - done
            known = history.window(start, self.block)
            drafted = pick(state.predicted, start[:, None] + jnp.arange(self.block))
            entries = {
                "trajectory": jnp.where(known < 0, drafted, known),
                "starts": start - state.prompt_length,
            }
            record = {
                name: write_rows(state.record[name], state.rounds, entry[:, None], active)
                for name, entry in entries.items()
            }
            state = dataclasses.replace(state, record=record, rounds=state.rounds + active)
        tokens = pick(state.predicted, history.length[:, None] + jnp.arange(self.slots))
        probs = jnp.cumprod(jnp.full(tokens.shape, _ACCEPTANCE, jnp.float32), 1)
        return Proposal.chain(tokens, self.slots - done, chances=probs), state

    def observe(self, state: _Iterate, context: Context, review: Review) -> _Iterate:
        if self.slots == 0:
            return state
        # Fresh noise says nothing about the next round, so the greedy token is the best prediction.
        sampling = context.sampling if context.noise.shared else Sampling()
        target = dataclasses.replace(review.distributions, sampling=sampling)
        before, steps = target.history.length, jnp.arange(self.slots)
        scored = jnp.cumprod(review.slots >= 0, 1).sum(1, dtype=jnp.int32)

        def predict(index: Array, predictions: Array) -> Array:
            return predictions.at[:, index].set(target.draw(review.slots[:, index], context.noise))

        # Slot `i` stood at position `before + i`, so its logits predict `before + i + 1`. Positions
        # that the round has turned into text need no prediction, and are copied from the history.
        settled = jnp.maximum(context.history.window(before + 1, self.slots), 0)
        first = jnp.where(scored > 0, context.history.length - before - 1, self.slots).min()
        predictions = lax.fori_loop(jnp.maximum(first, 0), scored.max(), predict, settled)
        places = before[:, None] + steps
        emitted = context.history.window(before, self.slots)
        right = (pick(state.predicted, places) == emitted) & (steps < scored[:, None])
        # A draft token counts as accepted only if all those before it were right too.
        right = jnp.cumprod(right, 1)
        news = {"fast_forwarded": right, "stationary": right * pick(state.held, places)}
        repeated = predictions == pick(state.predicted, places + 1)
        return dataclasses.replace(
            state,
            predicted=write_rows(state.predicted, before + 1, predictions, scored),
            held=write_rows(state.held, before + 1, repeated, scored),
            counts={name: state.counts[name] + new.sum(1) for name, new in news.items()},
        )

    def report(self, state: _Iterate) -> dict[str, Array]:
        return state.counts | state.record
