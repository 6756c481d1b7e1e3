"""A state-space layer's cache, which rolls back by replay.

A state is too large to keep for every slot. So a layer keeps two, and for each tentative slot only
the inputs of its step. Reaching another slot replays those steps, and reads no weight matrix.

Axes: `I` channels, `N` state entries a channel, `K` the convolution's size.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec import ops
from specdec.contracts import ROOT, Nodes
from specdec.ops.rows import marked_first, pick, select, write_rows
from specdec.pytrees import pytree

State = Float[Array, "B N I"]
Rates = Float[Array, "N I"]


@pytree
class Route:
    """The steps that visit a pass's nodes in turn. All layers take the same."""

    slots: Int[Array, "B L"]
    restarts: Bool[Array, "B L"]
    """Whether a step starts from the committed state, rather than from the step before."""
    steps: Int[Array, " B"]
    taps: Int[Array, "B T K"]
    """Where in `Recurrence.inputs` each node's convolution reads, oldest first."""

    @classmethod
    def of(cls, nodes: Nodes, tip: Int[Array, " B"], conv_size: int) -> "Route":
        """`tip` is the slot that `Recurrence.latest` follows, or `ROOT`."""
        (batch, width), size = nodes.tokens.shape, nodes.parents.shape[1]
        slots = nodes.start[:, None] + jnp.arange(width)
        lineage = ops.lineage_of(nodes.parents)
        paths = pick(lineage, slots)
        # A tip from `start` on is about to be overwritten.
        before = jnp.concatenate([tip[:, None], slots[:, :-1]], 1)
        usable = (before != ROOT) & (before < slots)
        goes_on = usable & (paths & (before[..., None] == jnp.arange(size))).any(-1)
        needed = paths & ~(goes_on[..., None] & pick(lineage, before))
        needed &= (jnp.arange(width) < nodes.count[:, None])[..., None]
        order = marked_first(needed.reshape(batch, -1)) % size

        past = conv_size - 1
        earlier = jnp.broadcast_to(jnp.arange(past) - 1, (batch, past))
        above = jnp.concatenate([earlier, nodes.parents + past], 1)
        taps = [slots + past]
        for _ in range(past):
            taps.insert(0, pick(above, taps[0]))
        restarts = pick(nodes.parents, order) == ROOT
        return cls(order, restarts, needed.sum((1, 2)), jnp.stack(taps, -1))


@pytree
class Recurrence:
    """One layer's cache. It is float32 at every precision, since errors in a state add up."""

    committed: State
    latest: State
    """The state after the slot that was scored last."""
    inputs: Float[Array, "B K-1+S I"]
    """What the convolution reads: the end of the committed text, then each slot."""
    steps: Float[Array, "B S I"]
    drives: Float[Array, "B S I"]
    writes: Float[Array, "B S N"]

    @classmethod
    def empty(cls, batch: int, slots: int, rates: Rates, conv_size: int) -> "Recurrence":
        states, channels = rates.shape
        rows = (states, states, conv_size - 1 + slots, slots, slots)
        shapes = [*((count, channels) for count in rows), (slots, states)]
        return cls(*(jnp.zeros((batch, *shape), jnp.float32) for shape in shapes))

    def convolve(
        self, x: Float[Array, "B T I"], kernel: Float[Array, "K I"], nodes: Nodes, route: Route
    ) -> tuple[Float[Array, "B T I"], "Recurrence"]:
        inputs = write_rows(self.inputs, nodes.start + len(kernel) - 1, x, nodes.count)
        mixed = sum_in_order(pick(inputs, route.taps) * kernel, -2)
        return mixed, dataclasses.replace(self, inputs=inputs)

    def scan(
        self,
        rates: Rates,
        x: Float[Array, "B T I"],
        steps: Float[Array, "B T I"],
        writes: Float[Array, "B T N"],
        reads: Float[Array, "B T N"],
        nodes: Nodes,
        route: Route,
    ) -> tuple[Float[Array, "B T I"], "Recurrence"]:
        """Each node's output, from the state of its own path."""
        cache = dataclasses.replace(
            self,
            steps=write_rows(self.steps, nodes.start, steps, nodes.count),
            drives=write_rows(self.drives, nodes.start, steps * x, nodes.count),
            writes=write_rows(self.writes, nodes.start, writes, nodes.count),
        )

        def visit(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, outputs = carry
            slot, going = route.slots[:, i], i < route.steps
            state = select(going & route.restarts[:, i], cache.committed, state)
            state = cache.advance(state, rates, slot, going)
            node = slot - nodes.start
            output = sum_in_order(state * pick(reads, node)[..., None], 1)
            return state, write_rows(outputs, node, output[:, None], going & (node >= 0))

        latest, outputs = lax.fori_loop(
            0, route.steps.max(), visit, (self.latest, jnp.zeros_like(x))
        )
        return outputs, dataclasses.replace(cache, latest=latest)

    def advance(
        self, state: State, rates: Rates, slot: Int[Array, " B"], going: Bool[Array, " B"]
    ) -> State:
        decay = jnp.exp(pick(self.steps, slot)[:, None] * rates)
        drives = pick(self.drives, slot)[:, None]
        # Given two bare products, the CPU would fuse either one with the sum, by the pass's shape.
        written = jnp.where(drives == 0, 0, pick(self.writes, slot)[..., None] * drives)
        return select(going, decay * state + written, state)


def keep_path(
    layers: Sequence[Recurrence],
    rates: Sequence[Rates],
    tip: Int[Array, " B"],
    path: Int[Array, "B D"],
    count: Int[Array, " B"],
) -> list[Recurrence]:
    """Commits the slots `path[:count]`. Where that passes the tip, only the rest is replayed."""
    depths = jnp.arange(path.shape[1])
    done = jnp.where((path == tip[:, None]) & (depths < count[:, None]), depths + 1, 0).max(1)

    def replay(i: Array, states: list[State]) -> list[State]:
        slot, going = pick(path, done + i), done + i < count
        return [
            layer.advance(state, own, slot, going)
            for layer, state, own in zip(layers, states, rates, strict=True)
        ]

    def moved_on(layer: Recurrence, state: State) -> Recurrence:
        past = layer.inputs.shape[1] - layer.steps.shape[1]
        index = count[:, None] + jnp.arange(past)
        window = pick(layer.inputs, jnp.where(index < past, index, past + pick(path, index - past)))
        inputs = layer.inputs.at[:, :past].set(window)
        return dataclasses.replace(layer, committed=state, inputs=inputs)

    states = [select(done > 0, layer.latest, layer.committed) for layer in layers]
    return list(map(moved_on, layers, lax.fori_loop(0, (count - done).max(), replay, states)))


def sum_in_order(values: Array, axis: int) -> Array:
    """A sum over a short axis whose bits, unlike those of `sum`, do not depend on the shape."""
    return functools.reduce(jnp.add, jnp.unstack(values, axis=axis))
