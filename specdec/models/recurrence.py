"""The cache of a recurrent layer, which rolls back by replay.

A state is too large to keep for every slot. So a layer keeps two, and for each tentative slot only
the inputs of its step. Reaching another slot replays those steps, and reads no weight matrix.

Axes: `I` channels and `K` the size of the causal convolution that precedes the recurrence.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec import ops
from specdec.contracts import ROOT
from specdec.models.layers import Arrays, Mixer
from specdec.ops.norm import sum_in_order
from specdec.ops.rows import marked_first, pick, select, write_rows
from specdec.pytrees import pytree

State = Float[Array, "B ..."]
Step = Callable[..., State]
"""Gives the next state, from a state and one token's inputs."""
Read = Callable[[State, Array], Array]
"""Gives a token's output, from the state after it and its query."""
_Shape = tuple[int, ...]


@pytree
class Recurrence:
    """One layer's cache. It is float32 at every precision, since errors in a state add up."""

    committed: State
    latest: State
    """The state after the *tip*, which is the slot that was scored last."""
    window: Float[Array, "B K-1+S I"]
    """What the convolution reads: the end of the committed text, and then each slot."""
    inputs: tuple[Float[Array, "B S ..."], ...]
    """For each slot, the arguments of its `Step`."""

    @classmethod
    def empty(
        cls, batch: int, slots: int, state: _Shape, kernel: _Shape, inputs: Sequence[_Shape]
    ) -> "Recurrence":
        def zeros(*shape: int) -> Array:
            return jnp.zeros((batch, *shape), jnp.float32)

        window = zeros(kernel[0] - 1 + slots, kernel[1])
        return cls(zeros(*state), zeros(*state), window, tuple(zeros(slots, *x) for x in inputs))

    def advance(self, step: Step, state: State, slot: Array, going: Bool[Array, " B"]) -> State:
        """Replays one slot's step in the rows that are `going`."""
        return select(going, step(state, *(pick(x, slot) for x in self.inputs)), state)


@dataclasses.dataclass(frozen=True)
class Recurrent(Mixer):
    """A mixer with a short convolution and then a state of fixed size."""

    conv_size: int

    @abc.abstractmethod
    def step(self, arrays: Arrays) -> Step:
        """The recurrence. It must not read a weight matrix, since rolling back replays it."""

    def plan(self, layout: ops.Layout | ops.Mask, tip: Any) -> Any:
        if isinstance(layout, ops.Mask):
            return Forest.of(layout, self.conv_size)
        return Route.of(layout, tip, self.conv_size)


@pytree
class Forest:
    """The plan of a pass in training: it keeps every token's state, and is differentiable."""

    parents: Int[Array, "B T"]
    taps: Int[Array, "B T K"]
    """Where in `Recurrence.window` each token's convolution reads, oldest first."""

    @classmethod
    def of(cls, mask: ops.Mask, conv_size: int) -> "Forest":
        """Each token follows the nearest earlier token that it sees."""
        batch, width = mask.positions.shape
        earlier = mask.mask & jnp.tri(width, k=-1, dtype=bool)
        parents = jnp.where(earlier, jnp.arange(width), ROOT).max(-1)
        return cls(parents, _taps(parents, jnp.zeros(batch, jnp.int32), width, conv_size))

    def convolve(self, cache: Recurrence, x: Array, kernel: Array) -> tuple[Array, Recurrence]:
        window = jnp.concatenate([cache.window, x], 1)
        return sum_in_order(pick(window, self.taps) * kernel, -2), cache

    def scan(
        self, cache: Recurrence, step: Step, inputs: Sequence[Array], read: Read, queries: Array
    ) -> tuple[Array, None]:
        # Entry 0 is the empty state, so token `i`'s state is at `i + 1`.
        def visit(states: State, i: Array) -> tuple[State, Array]:
            state = step(pick(states, self.parents[:, i] + 1), *(x[:, i] for x in inputs))
            return states.at[:, i + 1].set(state), read(state, queries[:, i])

        width = queries.shape[1]
        states = jnp.repeat(cache.committed[:, None], width + 1, 1)
        return lax.scan(visit, states, jnp.arange(width))[1].swapaxes(0, 1), None


@pytree
class Route:
    """The plan of a pass with a cache: the steps that visit its tokens in turn."""

    start: Int[Array, " B"]
    count: Int[Array, " B"]
    slots: Int[Array, "B L"]
    """The slot of each step. Those before `start` are replayed only to reach a new token."""
    restarts: Bool[Array, "B L"]
    """Whether a step starts from the committed state, rather than from the step before."""
    steps: Int[Array, " B"]
    taps: Int[Array, "B T K"]
    """Where in `Recurrence.window` each token's convolution reads, oldest first."""

    @classmethod
    def of(cls, layout: ops.Layout, tip: Int[Array, " B"], conv_size: int) -> "Route":
        """`tip` is the slot that `Recurrence.latest` follows, or `ROOT` if there is none."""
        (batch, width), size = layout.positions.shape, layout.parents.shape[1]
        slots = layout.start[:, None] + jnp.arange(width)
        lineage = ops.lineage_of(layout.parents)
        paths = pick(lineage, slots)
        # The state at hand when a token's turn comes is that of the slot `before` it. A tip from
        # `start` on is of no use, since that slot is about to be overwritten.
        before = jnp.concatenate([tip[:, None], slots[:, :-1]], 1)
        usable = (before != ROOT) & (before < slots)
        goes_on = usable & (paths & (before[..., None] == jnp.arange(size))).any(-1)
        # If that slot is an ancestor, only the rest of the token's path is run; otherwise all is.
        needed = paths & ~(goes_on[..., None] & pick(lineage, before))
        needed &= (jnp.arange(width) < layout.count[:, None])[..., None]
        # Parents precede children, so reading `needed` row by row visits each path in order.
        order = marked_first(needed.reshape(batch, -1)) % size
        restarts = pick(layout.parents, order) == ROOT
        taps = _taps(layout.parents, layout.start, width, conv_size)
        return cls(layout.start, layout.count, order, restarts, needed.sum((1, 2)), taps)

    def convolve(
        self, cache: Recurrence, x: Float[Array, "B T I"], kernel: Float[Array, "K I"]
    ) -> tuple[Float[Array, "B T I"], Recurrence]:
        window = write_rows(cache.window, self.start + len(kernel) - 1, x, self.count)
        mixed = sum_in_order(pick(window, self.taps) * kernel, -2)
        return mixed, dataclasses.replace(cache, window=window)

    def scan(
        self, cache: Recurrence, step: Step, inputs: Sequence[Array], read: Read, queries: Array
    ) -> tuple[Array, Recurrence]:
        """Each token's output, from the state of its own path."""
        pairs = zip(cache.inputs, inputs, strict=True)
        stored = tuple(write_rows(old, self.start, new, self.count) for old, new in pairs)
        cache = dataclasses.replace(cache, inputs=stored)

        def visit(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, outputs = carry
            slot, going = self.slots[:, i], i < self.steps
            state = select(going & self.restarts[:, i], cache.committed, state)
            state = cache.advance(step, state, slot, going)
            token = slot - self.start  # Negative for a replayed slot, which has no output.
            output = read(state, pick(queries, token))
            return state, write_rows(outputs, token, output[:, None], going & (token >= 0))

        one = jax.eval_shape(read, cache.latest, queries[:, 0])
        empty = jnp.zeros((*queries.shape[:2], *one.shape[1:]), one.dtype)
        latest, outputs = lax.fori_loop(0, self.steps.max(), visit, (cache.latest, empty))
        return outputs, dataclasses.replace(cache, latest=latest)


def _taps(parents: Int[Array, "B S"], start: Array, width: int, conv_size: int) -> Array:
    """Each token and its nearest ancestors, as entries of a window that begins `K - 1` earlier."""
    past = conv_size - 1
    # A committed entry follows the one before it, and `ROOT + past` is the last of them.
    earlier = jnp.broadcast_to(jnp.arange(past) - 1, (len(parents), past))
    above = jnp.concatenate([earlier, parents + past], 1)
    taps = [start[:, None] + jnp.arange(width) + past]
    for _ in range(past):
        taps.insert(0, pick(above, taps[0]))
    return jnp.stack(taps, -1)


def keep_path(
    layers: Sequence[tuple[Recurrence, Step]],
    tip: Int[Array, " B"],
    path: Int[Array, "B D"] | None,
    count: Int[Array, " B"],
) -> list[Recurrence]:
    """Commits the slots `path[:count]`. Where that passes the tip, only the rest is replayed."""
    depths = jnp.arange(layers[0][0].inputs[0].shape[1] if path is None else path.shape[1])
    slots = jnp.broadcast_to(depths, (len(count), len(depths))) if path is None else path
    # How many steps of the path `latest` has already taken: none, if the tip is off the path.
    done = jnp.where((slots == tip[:, None]) & (depths < count[:, None]), depths + 1, 0).max(1)

    def replay(i: Array, states: list[State]) -> list[State]:
        slot, going = pick(slots, done + i), done + i < count
        pairs = zip(layers, states, strict=True)
        return [cache.advance(step, state, slot, going) for (cache, step), state in pairs]

    def moved_on(cache: Recurrence, state: State) -> Recurrence:
        # The new start of the window is the last `past` entries of the old start and the path.
        past = cache.window.shape[1] - cache.inputs[0].shape[1]
        index = count[:, None] + jnp.arange(past)
        kept = pick(cache.window, jnp.where(index < past, index, past + pick(slots, index - past)))
        return dataclasses.replace(
            cache, committed=state, window=cache.window.at[:, :past].set(kept)
        )

    caches = [cache for cache, _ in layers]
    states = [select(done > 0, cache.latest, cache.committed) for cache in caches]
    return list(map(moved_on, caches, lax.fori_loop(0, (count - done).max(), replay, states)))
