"""Mamba's selective state space as a mixer (Gu and Dao, arXiv 2312.00752)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specdec import ops
from specdec.models.axes import Axis
from specdec.models.layers import Arrays, Hidden, Weights
from specdec.models.parameters import Parameter, ResidualStream, module
from specdec.models.recurrence import Path, Recurrence, Recurrent, Tree
from specdec.models.replay import Route, replay_path, scan_forest
from specdec.models.sharding import whole
from specdec.ops import state_space
from specdec.ops.rows import select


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
        cache = self.empty(batch, slots, (states, channels), (channels,), inputs)
        return dataclasses.replace(cache, latest=jnp.zeros_like(cache.committed))

    def plan(self, layout: ops.Layout | ops.Mask, tip: Any) -> Any:
        """The route is None where the tokens are not scanned one by one."""
        tree = Tree.of(layout, self.conv_size)
        if isinstance(layout, ops.Mask) or (layout.is_chain and tree.width > state_space.CHUNK):
            return tree, None
        return tree, Route.of(tree, tip)

    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        def project(name: str, x: Array, norm: str = "") -> Array:
            return weights.dense(name, x, norm=weights.norm(norm), out_dtype=jnp.float32)

        (tree, route), arrays, conv = plan, weights.arrays, weights.arrays["conv"]
        is_training = cache is None
        cache = cache or self.init_cache(arrays, len(hidden), 0, tree.width, weights.dtype)
        both = project("expand", hidden, "mixer_norm")
        x, gate = jnp.unstack(both.reshape(*hidden.shape[:2], -1, 2), axis=-1)
        x, cache = tree.convolve(cache, x, conv["weight"])
        x = jax.nn.silu(x + conv.get("bias", 0))
        cuts = [self.step_rank, self.step_rank + self.state_size]
        sizes, writes, reads = jnp.split(whole(project("select", x)), cuts, -1)
        if self.selection_norms:
            writes = ops.normalize(writes, weights.norm("write_norm"))
            reads = ops.normalize(reads, weights.norm("read_norm"))
        sizes = jax.nn.softplus(project("step", sizes, "step_norm"))
        inputs = tuple(map(tree.store, cache.inputs, (sizes, sizes * x, writes)))
        cache, rates = dataclasses.replace(cache, inputs=inputs), _rates(arrays)
        step, state = functools.partial(state_space.step, rates), cache.committed
        if is_training:
            y, cache = scan_forest(tree, cache, step, state_space.read, reads), None
        elif weights.native:
            place = tree.start, tree.count, tree.parents
            y = state_space.native_scan(rates, state, inputs, reads, *place)
        elif route is None:
            y, last = state_space.scan_chain(rates, state, inputs, reads, tree.start, tree.count)
            cache = dataclasses.replace(cache, latest=select(tree.count > 0, last, cache.latest))
        else:
            y, cache = route.scan(cache, step, state_space.read, reads)
        y = (y + x * arrays["skip"]["weight"]) * jax.nn.silu(gate)
        return weights.add("contract", y, hidden), cache

    def commit(
        self, caches: Sequence[Recurrence], arrays: Sequence[Arrays], path: Path, native: bool
    ) -> list[Recurrence]:
        rates = [_rates(own) for own in arrays]
        if native:
            states = [
                state_space.native_commit(
                    own, cache.committed, cache.inputs, path.slots, path.count
                )
                for own, cache in zip(rates, caches, strict=True)
            ]
        else:
            steps = [functools.partial(state_space.step, own) for own in rates]
            states = replay_path(caches, steps, path)
        return list(map(path.move_on, caches, states))


def _rates(arrays: Arrays) -> Array:
    return -jnp.exp(arrays["log_rates"]["weight"])
