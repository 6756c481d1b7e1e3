"""Mamba's selective state space as a mixer (Gu and Dao, arXiv 2312.00752).

Axes: `I` channels, and `N` state entries a channel.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from specdec import ops
from specdec.models.axes import Axis
from specdec.models.layers import Arrays, Hidden, Weights
from specdec.models.parameters import Parameter, ResidualStream, module
from specdec.models.recurrence import Recurrence, Recurrent, Step
from specdec.models.sharding import whole
from specdec.ops.norm import sum_in_order

_State = Float[Array, "B N I"]


@dataclasses.dataclass(frozen=True)
class StateSpace(Recurrent):
    """`MambaConfig` explains the fields. The rows of `expand` alternate between input and gate."""

    width: int
    state_size: int
    step_rank: int
    conv_bias: bool = True
    bias: bool = False
    selection_norms: bool = False

    def declare(self, stream: ResidualStream) -> Arrays:
        size, rank, states = self.width, self.step_rank, self.state_size
        inner = Axis("inner", size, pads=True)

        def per_channel(*rows: int) -> Parameter:
            return Parameter("plain", (*rows, size), (*[None] * len(rows), inner))

        conv_bias = {"bias": per_channel()} if self.conv_bias else {}
        norms = {"step_norm": rank, "write_norm": states, "read_norm": states}
        return {
            "mixer_norm": stream.norm(),
            "expand": stream.reader(2 * size, inner, self.bias),
            "conv": module(per_channel(self.conv_size)) | conv_bias,
            "select": module(Parameter("matrix", (rank + 2 * states, size), (None, inner))),
            "step": module(Parameter("matrix", (size, rank), (inner, None)), bias=True),
            "log_rates": module(per_channel(states)),
            "skip": module(per_channel()),
            **stream.writer("contract", size, inner, self.bias),
            **{name: stream.norm(length) for name, length in norms.items() if self.selection_norms},
        }

    def init_cache(self, arrays: Arrays, batch: int, capacity: int, slots: int, dtype: str) -> Any:
        states, channels = arrays["log_rates"]["weight"].shape
        inputs = (channels,), (channels,), (states,)
        return Recurrence.empty(
            batch, slots, (states, channels), (self.conv_size, channels), inputs
        )

    def step(self, arrays: Arrays) -> Step:
        rates = -jnp.exp(arrays["log_rates"]["weight"])

        def advance(state: _State, sizes: Array, drives: Array, writes: Array) -> _State:
            # Given two bare products, the CPU would fuse either with the sum, by the pass's shape.
            written = jnp.where(drives[:, None] == 0, 0, writes[..., None] * drives[:, None])
            return jnp.exp(sizes[:, None] * rates) * state + written

        return advance

    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        def project(name: str, x: Array, norm: str = "") -> Array:
            return weights.dense(name, x, norm=weights.norm(norm), out_dtype=jnp.float32)

        def read(state: _State, reads: Array) -> Array:
            return sum_in_order(state * reads[..., None], 1)

        arrays, conv = weights.arrays, weights.arrays["conv"]
        cache = cache or self.init_cache(arrays, len(hidden), 0, 0, weights.dtype)
        both = project("expand", hidden, "mixer_norm")
        x, gate = jnp.unstack(both.reshape(*hidden.shape[:2], -1, 2), axis=-1)
        x, cache = plan.convolve(cache, x, conv["weight"])
        x = jax.nn.silu(x + conv.get("bias", 0))
        cuts = [self.step_rank, self.step_rank + self.state_size]
        sizes, writes, reads = jnp.split(whole(project("select", x)), cuts, -1)
        if self.selection_norms:
            writes = ops.normalize(writes, weights.norm("write_norm"))
            reads = ops.normalize(reads, weights.norm("read_norm"))
        sizes = jax.nn.softplus(project("step", sizes, "step_norm"))
        y, cache = plan.scan(cache, self.step(arrays), (sizes, sizes * x, writes), read, reads)
        y = (y + x * arrays["skip"]["weight"]) * jax.nn.silu(gate)
        return weights.add("contract", y, hidden), cache
