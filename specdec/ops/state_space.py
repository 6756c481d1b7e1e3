"""Mamba's recurrence: one step, a long chain in chunks, and any tree on the native kernel.

Axes: `I` channels, and `N` state entries a channel.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.ops import native as kernels
from specdec.ops.norm import sum_in_order
from specdec.ops.rows import pick, write_rows

CHUNK = 16
"""How many tokens' states exist at once, in `scan_chain`."""

Rates = Float[Array, "N I"]
State = Float[Array, "B N I"]
Inputs = Sequence[Array]
"""For each slot, the arguments of `step`: sizes and drives `[B, S, I]`, and writes `[B, S, N]`."""


def step(rates: Rates, state: State, sizes: Array, drives: Array, writes: Array) -> State:
    # Given two bare products, the CPU would fuse either with the sum, by the pass's shape.
    written = jnp.where(drives[:, None] == 0, 0, writes[..., None] * drives[:, None])
    return jnp.exp(sizes[:, None] * rates) * state + written


def read(state: Float[Array, "... N I"], reads: Float[Array, "... N"]) -> Float[Array, "... I"]:
    return sum_in_order(state * reads[..., None], -2)


def scan_chain(
    rates: Rates,
    state: State,
    inputs: Inputs,
    reads: Float[Array, "B T N"],
    start: Int[Array, " B"],
    count: Int[Array, " B"],
) -> tuple[Float[Array, "B T I"], State]:
    """The outputs of the `count` slots from `start` on, and the state after the last of them.

    `state` precedes slot 0. The tokens of a chunk are combined by a parallel prefix scan.
    """

    # A run of steps is the sum of its sizes, and what it makes of an empty state.
    def join(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
        return first[0] + then[0], jnp.exp(then[0] * rates) * first[1] + then[1]

    def run_chunk(i: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, outputs = carry
        first = jnp.full_like(start, i * CHUNK)
        slots = first[:, None] + jnp.arange(CHUNK)
        is_used = (slots < ends[:, None])[..., None]
        # A step of size 0 that writes nothing leaves the state as it is.
        sizes, drives, writes = (jnp.where(is_used, pick(x, slots), 0) for x in inputs)
        steps = sizes[:, :, None], writes[..., None] * drives[:, :, None]
        sums, written = lax.associative_scan(join, steps, axis=1)
        states = jnp.exp(sums * rates) * state[:, None] + written
        output = read(states, pick(reads, slots - start[:, None]))
        return states[:, -1], write_rows(outputs, first, output, ends - first)

    ends = jnp.where(count > 0, start + count, 0)
    chunks = -(-ends.max() // CHUNK)
    state, outputs = lax.fori_loop(0, chunks, run_chunk, (state, jnp.zeros_like(inputs[0])))
    return pick(outputs, start[:, None] + jnp.arange(reads.shape[1])), state


def native_scan(
    rates: Rates,
    state: State,
    inputs: Inputs,
    reads: Float[Array, "B T N"],
    start: Int[Array, " B"],
    count: Int[Array, " B"],
    parents: Int[Array, "B S"],
) -> Float[Array, "B T I"]:
    """The outputs of the `count` slots from `start` on, each from the state of its own path."""
    result = jax.ShapeDtypeStruct((*reads.shape[:2], rates.shape[1]), jnp.float32)
    indices = [x.astype(jnp.int32) for x in (start, count, parents)]
    operands = [state, rates, *inputs, reads, *indices]
    isa = np.int32(kernels.isa_index())
    return kernels.call("specdec_state_space", [result], operands, isa=isa)[0]


def native_commit(
    rates: Rates, state: State, inputs: Inputs, path: Int[Array, "B D"], count: Int[Array, " B"]
) -> State:
    """The state after the slots `path[:count]`, in place."""
    result = jax.ShapeDtypeStruct(state.shape, state.dtype)
    operands = [state, rates, *inputs, path.astype(jnp.int32), count.astype(jnp.int32)]
    isa = np.int32(kernels.isa_index())
    return kernels.call("specdec_commit_state_space", [result], operands, {0: 0}, isa=isa)[0]
