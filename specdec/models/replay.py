"""Runs any recurrence over a tree in XLA, one step at a time.

Besides the committed state it keeps the latest, so that a chain never repeats a step. Reaching
another branch replays that branch's steps from their stored inputs.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specdec import ops
from specdec.contracts import ROOT
from specdec.models.recurrence import Path, Recurrence, State, Tree
from specdec.ops.rows import marked_first, pick, select, write_rows
from specdec.pytrees import pytree

Step = Callable[..., State]
"""Gives the next state, from a state and one slot's `Recurrence.inputs`."""
Read = Callable[[State, Array], Array]
"""Gives a token's output, from the state after it and its query."""


@pytree
class Route:
    """The steps that visit the tokens of a pass in turn."""

    start: Int[Array, " B"]
    slots: Int[Array, "B L"]
    """The slot of each step. Those before `start` are replayed only to reach a new token."""
    restarts: Bool[Array, "B L"]
    """Whether a step starts from the committed state, rather than from the step before."""
    steps: Int[Array, " B"]

    @classmethod
    def of(cls, tree: Tree, tip: Int[Array, " B"]) -> "Route":
        """`tip` is the slot that `Recurrence.latest` follows, or `ROOT` if there is none."""
        (batch, size), slots = tree.parents.shape, tree.slots
        lineage = ops.lineage_of(tree.parents)
        paths = pick(lineage, slots)
        # The state at hand when a token's turn comes is that of the slot `before` it. A tip from
        # `start` on is of no use, since that slot is about to be overwritten.
        before = jnp.concatenate([tip[:, None], slots[:, :-1]], 1)
        usable = (before != ROOT) & (before < slots)
        goes_on = usable & (paths & (before[..., None] == jnp.arange(size))).any(-1)
        # If that slot is an ancestor, only the rest of the token's path is run; otherwise all is.
        needed = paths & ~(goes_on[..., None] & pick(lineage, before)) & tree.live[..., None]
        # Parents precede children, so reading `needed` row by row visits each path in order.
        order = marked_first(needed.reshape(batch, -1)) % size
        return cls(tree.start, order, pick(tree.parents, order) == ROOT, needed.sum((1, 2)))

    def scan(
        self, cache: Recurrence, step: Step, read: Read, queries: Array
    ) -> tuple[Array, Recurrence]:
        """Each token's output, from the state of its own path."""

        def visit(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, outputs = carry
            slot, going = self.slots[:, i], i < self.steps
            state = select(going & self.restarts[:, i], cache.committed, state)
            state = _advance(cache, step, state, slot, going)
            token = slot - self.start  # Negative for a replayed slot, which has no output.
            output = read(state, pick(queries, token))
            return state, write_rows(outputs, token, output[:, None], going & (token >= 0))

        one = jax.eval_shape(read, cache.committed, queries[:, 0])
        empty = jnp.zeros((*queries.shape[:2], *one.shape[1:]), one.dtype)
        latest, outputs = lax.fori_loop(0, self.steps.max(), visit, (cache.latest, empty))
        return outputs, dataclasses.replace(cache, latest=latest)


def scan_forest(tree: Tree, cache: Recurrence, step: Step, read: Read, queries: Array) -> Array:
    """`Route.scan` for training: it keeps every token's state, and is differentiable."""

    # Entry 0 is the empty state, so token `i`'s state is at `i + 1`.
    def visit(states: State, i: Array) -> tuple[State, Array]:
        state = step(pick(states, tree.parents[:, i] + 1), *(x[:, i] for x in cache.inputs))
        return states.at[:, i + 1].set(state), read(state, queries[:, i])

    states = jnp.repeat(cache.committed[:, None], tree.width + 1, 1)
    return lax.scan(visit, states, jnp.arange(tree.width))[1].swapaxes(0, 1)


def replay_path(caches: Sequence[Recurrence], steps: Sequence[Step], path: Path) -> list[State]:
    """Each layer's state at the end of `path`. If that passes the tip, only the rest is run."""
    assert path.tip is not None
    depths = jnp.arange(path.slots.shape[1])
    is_tip = (path.slots == path.tip[:, None]) & (depths < path.count[:, None])
    # How many steps of the path `latest` has already taken: none, if the tip is off the path.
    done = jnp.where(is_tip, depths + 1, 0).max(1)

    def replay(i: Array, states: list[State]) -> list[State]:
        slot, going = pick(path.slots, done + i), done + i < path.count
        return [_advance(*layer, slot, going) for layer in zip(caches, steps, states, strict=True)]

    def begin(cache: Recurrence) -> State:
        assert cache.latest is not None
        return select(done > 0, cache.latest, cache.committed)

    return lax.fori_loop(0, (path.count - done).max(), replay, list(map(begin, caches)))


def _advance(cache: Recurrence, step: Step, state: State, slot: Array, going: Array) -> State:
    """Replays one slot's step in the rows that are `going`."""
    return select(going, step(state, *(pick(x, slot) for x in cache.inputs)), state)
