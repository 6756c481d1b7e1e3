"""The Linen module of one Mamba or Jamba layer."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.contracts import Nodes
from specdec.models.layers import Block, Hidden
from specdec.models.mamba_config import MambaConfig
from specdec.models.recurrence import Recurrence, Route, sum_in_order
from specdec.models.sharding import whole
from specdec.ops.rows import marked_first, pick, select


class MambaBlock(Block):
    """A state space or attention, and then an MLP, a mixture of them or nothing.

    The residual stream is float32, and the matrices are applied in `dtype`.
    """

    config: MambaConfig
    dtype: str

    def __call__(  # type: ignore[override]
        self, hidden: Hidden, cache: Any, nodes: Nodes, layout: ops.Layout, route: Route
    ) -> tuple[Hidden, Any]:
        if isinstance(cache, Recurrence):
            mixed, cache = self.recur(hidden, cache, nodes, route)
            hidden = self.add("contract", mixed, nodes.count, hidden)
        else:
            qkv = self.project("qkv", hidden, nodes.count, norm=self.norm("mixer_norm"))
            qkv = qkv.reshape(*hidden.shape[:2], cache.keys.shape[1], -1, self.config.head_dim)
            mixed, cache = self.attend(
                qkv.astype(self.dtype), cache, layout, native=self.native, scale=self.scale
            )
            hidden = self.add("out", mixed, nodes.count, hidden)
        if self.has_variable("params", "experts"):
            hidden += whole(self.mix_experts(hidden, nodes.count))
        elif self.config.has_mlp:
            hidden += whole(self.mlp(self.variables["params"], hidden, nodes.count))
        return hidden, cache

    @nn.nowrap
    def project(self, name: str, x: Array, count: Array, **options: Any) -> Array:
        return self.dense(name, x.astype(self.dtype), count, out_dtype=jnp.float32, **options)

    @nn.nowrap
    def add(self, name: str, x: Array, count: Array, residual: Hidden) -> Hidden:
        return whole(self.project(name, x, count, residual=residual))

    @nn.nowrap
    def recur(
        self, hidden: Hidden, cache: Recurrence, nodes: Nodes, route: Route
    ) -> tuple[Float[Array, "B T I"], Recurrence]:
        config, count, conv = self.config, nodes.count, self.arrays("conv")
        both = self.project("expand", hidden, count, norm=self.norm("mixer_norm"))
        x, gate = jnp.unstack(both.reshape(*hidden.shape[:2], -1, 2), axis=-1)
        x, cache = cache.convolve(x, conv["weight"], nodes, route)
        x = jax.nn.silu(x + conv.get("bias", 0))

        cuts = [config.step_rank, config.step_rank + config.state_size]
        steps, writes, reads = jnp.split(whole(self.project("select", x, count)), cuts, -1)
        norm = None
        if config.selection_norms:
            norm = self.norm("step_norm")
            writes = ops.normalize(writes, self.norm("write_norm"))
            reads = ops.normalize(reads, self.norm("read_norm"))
        steps = jax.nn.softplus(self.project("step", steps, count, norm=norm))
        y, cache = cache.scan(self.arrays("rates")["weight"], x, steps, writes, reads, nodes, route)
        return (y + x * self.arrays("skip")["weight"]) * jax.nn.silu(gate), cache

    @nn.nowrap
    def mlp(self, arrays: Any, hidden: Hidden, count: Int[Array, " B"]) -> Hidden:
        inner = ops.linear(
            hidden.astype(self.dtype),
            arrays["up"]["weight"],
            count=count,
            norm=self.norm("mlp_norm"),
            activation=self.config.activation,
            gated=True,
        )
        return ops.linear(inner, arrays["down"]["weight"], count=count, out_dtype=jnp.float32)

    @nn.nowrap
    def mix_experts(self, hidden: Hidden, count: Int[Array, " B"]) -> Hidden:
        """No token is dropped, and the weights of an expert that no token chose are not read."""
        scores = self.project("router", hidden, count, norm=self.norm("mlp_norm"))
        odds = jnp.exp(scores - scores.max(-1, keepdims=True))
        shares = odds / sum_in_order(odds, -1)[..., None]
        _, best = lax.top_k(scores, self.config.experts_per_token)
        live = jnp.arange(hidden.shape[1]) < count[:, None]

        def answers(expert: Any, chosen: Array) -> Hidden:
            if not self.native:
                return self.mlp(expert, hidden, count=count)
            # The kernels compute only a row's first tokens, so the chosen ones move there.
            moved = self.mlp(expert, pick(hidden, marked_first(chosen)), chosen.sum(1))
            return pick(moved, jnp.cumsum(chosen, 1) - 1)

        def add(index: int, expert: Any, chosen: Array, total: Hidden) -> Hidden:
            return select(chosen, total + shares[..., index, None] * answers(expert, chosen), total)

        total = jnp.zeros_like(hidden)
        for index, expert in enumerate(self.arrays("experts")):
            chosen = live & (best == index).any(-1)
            step = functools.partial(add, index, expert, chosen)
            # The sum passes through each branch, so that all devices of a mesh reach the experts'
            # all-reduces in one order.
            total = step(total) if self.native else lax.cond(chosen.any(), step, lambda t: t, total)
        return total
