"""The two ways to give later tokens the keys and values of layers that a token skipped.

A *stage* is the run of layers from one exit to the next, or to the end. Entries are numbered as
in the cache: the committed text, and then the tentative slots.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import Nodes
from specdec.contracts.trees import fold_paths
from specdec.early_exit.parts import filling, reach
from specdec.models import KVCache, Transformer
from specdec.models.layers import Hidden
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static


@pytree
class Queue:
    """Tokens that exited early, and whose later layers are still missing from the KV cache.

    They run each stage together with the next token that enters it. Entries pass a stage in order,
    so one count for each stage says who waits: the entries from `done[stage]` on. No stage is ahead
    of the one before it, so the last one has the longest queue.
    """

    states: Float[Array, "B ring H"]
    """Entry `i`'s latest hidden state, at `i % ring`."""
    tokens: Int[Array, "B ring"]
    """The same entries' tokens, for a model with per-layer inputs."""
    done: Int[Array, "B stages"]
    """How many entries have passed each stage."""
    capacity: int = static()
    """The most entries that may wait between passes."""

    @classmethod
    def empty(
        cls, model: Transformer, length: Array, stages: int, capacity: int, slots: int
    ) -> "Queue":
        states = jnp.zeros((len(length), capacity + slots, model.config.width), model.hidden_dtype)
        tokens = jnp.zeros(states.shape[:2], jnp.int32)
        return cls(states, tokens, jnp.tile(length[:, None], (1, stages)), capacity)

    def enter(self, first: Int[Array, " B"], hidden: Hidden, nodes: Nodes) -> "Queue":
        """Takes new entries from `first` on, in place of any that were there."""
        count = nodes.count
        tokens = write_ring(self.tokens, first, nodes.tokens.astype(jnp.int32), count)
        # A slot that is written again has passed no stage, whatever its last token had.
        done = jnp.where(count[:, None] > 0, jnp.minimum(self.done, first[:, None]), self.done)
        return Queue(write_ring(self.states, first, hidden, count), tokens, done, self.capacity)

    def overflows(self, first: Int[Array, " B"], count: Int[Array, " B"]) -> Bool[Array, " B"]:
        """The rows in which more than `capacity` entries would wait if all the new ones exited."""
        return (count > 0) & (first + count - self.done[:, -1] > self.capacity)

    def run(
        self,
        model: Transformer,
        kv: KVCache,
        nodes: Nodes,
        stage: int,
        layers: range,
        wanted: Int[Array, " B"],
    ) -> tuple[list[Hidden], KVCache, "Queue"]:
        """Takes the first `wanted` of `nodes` through a stage, behind all that wait for it.

        Returns their last two states.
        """
        first, done = kv.length + nodes.start, self.done[:, stage]
        # The pass covers the entries from the first that waits to the last that is wanted.
        count = jnp.where(wanted > 0, first + wanted - done, 0)
        steps = jnp.arange(nodes.tokens.shape[1])
        entries = done[:, None] + jnp.arange(self.capacity + len(steps))

        # This stage's layers hold only `length` committed entries. For them, the other `lag`
        # committed entries are a chain of tentative slots, and the real slots follow, moved up by
        # `lag`.
        length = jnp.minimum(done, kv.length)
        lag, slots = (kv.length - length)[:, None], self.capacity + nodes.parents.shape[1]
        parents = jnp.broadcast_to(jnp.arange(slots) - 1, (len(done), slots))
        positions = entries
        if not nodes.is_chain:
            # `parents + 1` is the slot itself. A parent of `ROOT` becomes `lag - 1`, the chain's
            # end.
            own = pick(nodes.parents, parents + 1 - lag) + lag
            parents = jnp.where(parents + 1 < lag, parents, jnp.minimum(own, parents))
            depths = fold_paths(jnp.add, jnp.ones_like(parents), parents) - 1
            positions = length[:, None] + pick(depths, entries - length[:, None])
        hidden, tokens = (pick(x, entries % x.shape[1]) for x in (self.states, self.tokens))
        window = Nodes(tokens, positions, parents, done - length, count, nodes.is_chain)
        states, after = model.run_layers(
            hidden, dataclasses.replace(kv, length=length), window, layers
        )

        queue = Queue(
            write_ring(self.states, done, states[-1], count),
            self.tokens,
            self.done.at[:, stage].add(count),
            self.capacity,
        )
        # The caller's own tokens come after those that waited.
        ours = (first - done)[:, None] + steps
        return (
            [pick(x, ours) for x in states[-2:]],
            dataclasses.replace(after, length=kv.length),
            queue,
        )

    def commit(self, length: Array, count: Array, path: Array | None) -> "Queue":
        """Follows a commit of the KV cache, whose committed length was `length`."""
        states, tokens = self.states, self.tokens
        done = jnp.minimum(self.done, (length + count)[:, None])
        if path is not None:
            # The path's slots rise, so those that have passed a stage are a prefix of it.
            kept = jnp.arange(path.shape[1]) < count[:, None]
            passed = (length[:, None] + path)[:, None] < self.done[..., None]
            done = jnp.minimum(done, length[:, None] + (passed & kept[:, None]).sum(-1))
            states, tokens = (keep_path(x, length, count, path) for x in (states, tokens))
        return Queue(states, tokens, jnp.where(count[:, None] > 0, done, self.done), self.capacity)


def run_going(
    model: Transformer,
    hidden: Hidden,
    kv: KVCache,
    nodes: Nodes,
    layers: range,
    going: Bool[Array, "B T"],
) -> tuple[list[Hidden], KVCache]:
    """Runs a stage up to each row's last `going` token. The others keep their exit states."""
    nodes, states = dataclasses.replace(nodes, count=reach(going)), [hidden]
    for layer in layers:
        (_, after), kv = model.run_layers(states[-1], kv, nodes, [layer])
        states.append(jnp.where(going[..., None], after, hidden))
    return states[-2:], kv


def fill(
    model: Transformer, hidden: Hidden, kv: KVCache, nodes: Nodes, layers: range, first: Array
) -> KVCache:
    """Gives each layer the exit states of the tokens from `first` on, to project by itself."""
    rest = first[:, None] + jnp.arange(hidden.shape[1])
    nodes = dataclasses.replace(
        nodes,
        positions=pick(nodes.positions, rest),
        start=nodes.start + first,
        count=nodes.count - first,
    )
    return model.run_layers(pick(hidden, rest), kv, nodes, layers, filling)[1]


def write_ring(ring: Array, first: Array, values: Array, count: Array) -> Array:
    """Writes `values[b, :count[b]]` from entry `first[b]` on."""
    size, steps = ring.shape[1], jnp.arange(values.shape[1])
    index = jnp.where(steps < count[:, None], (first[:, None] + steps) % size, size)
    return ring.at[jnp.arange(len(ring))[:, None], index].set(values, mode="drop")


def keep_path(ring: Array, length: Array, count: Array, path: Array) -> Array:
    """Moves the entries of the slots `path[:count]` to the end of the committed text."""
    return write_ring(ring, length, pick(ring, (length[:, None] + path) % ring.shape[1]), count)
