"""What recurrent layers share: a short convolution, and a cache that rolls back by replay.

A state is too large to keep for every slot. So a layer keeps the committed one, and for each
tentative slot only the inputs of its step. A commit replays those steps, and reads no matrix.

Axes: `K` is the size of the causal convolution that precedes the recurrence.

States are float32 at every precision. On XLA, the delta rule solves one triangular system for a
chunk or a tree, so in training its memory grows with the square of the length. A state space scans
a prompt in parallel, and takes a draft step by step. A mesh splits the key heads or the channels.
"""

import abc
import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec import ops
from specdec.contracts import ROOT
from specdec.models.layers import Arrays, Mixer
from specdec.ops.norm import sum_in_order
from specdec.ops.rows import pick, write_rows
from specdec.pytrees import pytree

State = Float[Array, "B ..."]
_Shape = tuple[int, ...]


@pytree
class Recurrence:
    """One layer's cache. It is float32 at every precision, since errors in a state add up."""

    committed: State
    window: Float[Array, "B K-1+S ..."]
    """What the convolution reads: the end of the committed text, and then each slot."""
    inputs: tuple[Float[Array, "B S ..."], ...]
    """For each slot, what its step needs besides the state."""
    latest: State | None = None
    """For a `Route`: the state after the *tip*, which is the slot that was scored last."""

    @property
    def slots(self) -> int:
        return self.inputs[0].shape[1]


@pytree
class Tree:
    """Where the tokens of a pass lie among the slots."""

    start: Int[Array, " B"]
    count: Int[Array, " B"]
    parents: Int[Array, "B S"]
    taps: Int[Array, "B T K"]
    """Where in `Recurrence.window` each token's convolution reads, oldest first."""

    @classmethod
    def of(cls, layout: ops.Layout | ops.Mask, conv_size: int) -> "Tree":
        """Under a mask, each token follows the nearest earlier token that it sees."""
        batch, width = layout.positions.shape
        if isinstance(layout, ops.Mask):
            earlier = layout.mask & jnp.tri(width, k=-1, dtype=bool)
            parents = jnp.where(earlier, jnp.arange(width), ROOT).max(-1)
            start, count = jnp.zeros(batch, jnp.int32), jnp.full(batch, width, jnp.int32)
        else:
            start, count, parents = layout.start, layout.count, layout.parents
        past = conv_size - 1
        # A committed entry follows the one before it, and `ROOT + past` is the last of them.
        committed = jnp.broadcast_to(jnp.arange(past) - 1, (len(parents), past))
        above = jnp.concatenate([committed, parents + past], 1)
        taps = [start[:, None] + jnp.arange(width) + past]
        for _ in range(past):
            taps.insert(0, pick(above, taps[0]))
        return cls(start, count, parents, jnp.stack(taps, -1))

    @property
    def width(self) -> int:
        return self.taps.shape[1]

    @property
    def slots(self) -> Int[Array, "B T"]:
        return self.start[:, None] + jnp.arange(self.width)

    @property
    def live(self) -> Bool[Array, "B T"]:
        return jnp.arange(self.width) < self.count[:, None]

    def store(self, buffer: Float[Array, "B S ..."], values: Float[Array, "B T ..."]) -> Array:
        """Writes the live tokens' values to their slots."""
        return write_rows(buffer, self.start, values, self.count)

    def convolve(
        self, cache: Recurrence, x: Float[Array, "B T ..."], kernel: Float[Array, "K ..."]
    ) -> tuple[Float[Array, "B T ..."], Recurrence]:
        """Mixes each token with its nearest ancestors."""
        window = write_rows(cache.window, self.start + len(kernel) - 1, x, self.count)
        mixed = sum_in_order(pick(window, self.taps) * kernel, 2)
        return mixed, dataclasses.replace(cache, window=window)


@pytree
class Path:
    """A commit keeps `slots[:count]`."""

    slots: Int[Array, "B D"]
    count: Int[Array, " B"]
    tip: Int[Array, " B"] | None
    """The slot that `Recurrence.latest` follows, or `ROOT`."""

    @classmethod
    def of(cls, cache: Recurrence, slots: Array | None, count: Array, tip: Array | None) -> "Path":
        """Without `slots`, it is a chain."""
        chain = jnp.broadcast_to(jnp.arange(cache.slots), (len(count), cache.slots))
        return cls(chain if slots is None else slots, count, tip)

    def move_on(self, cache: Recurrence, state: State) -> Recurrence:
        """The cache after the commit, given the state at the end of the path."""
        # The new start of the window is the last `past` entries of the old start and the path.
        past = cache.window.shape[1] - cache.slots
        index = self.count[:, None] + jnp.arange(past)
        index = jnp.where(index < past, index, past + pick(self.slots, index - past))
        window = cache.window.at[:, :past].set(pick(cache.window, index))
        return dataclasses.replace(cache, committed=state, window=window)


@dataclasses.dataclass(frozen=True)
class Recurrent(Mixer):
    """A mixer with a short convolution and then a state of fixed size."""

    conv_size: int

    @abc.abstractmethod
    def commit(
        self, caches: Sequence[Recurrence], arrays: Sequence[Arrays], path: Path, native: bool
    ) -> list[Recurrence]:
        """Takes all layers that have this mixer along `path`. It must not read a weight matrix."""

    def empty(
        self, batch: int, slots: int, state: _Shape, channels: _Shape, inputs: Sequence[_Shape]
    ) -> Recurrence:
        """A cache of zeros, from the shapes that one row and one token need."""

        def zeros(*shape: int) -> Array:
            return jnp.zeros((batch, *shape), jnp.float32)

        window = zeros(self.conv_size - 1 + slots, *channels)
        return Recurrence(zeros(*state), window, tuple(zeros(slots, *x) for x in inputs))
