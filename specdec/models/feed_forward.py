"""The feed-forward networks: an MLP, and a mixture of them."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specdec.models.axes import Axis
from specdec.models.layers import Arrays, FeedForward, Hidden, Weights
from specdec.models.parameters import ResidualStream
from specdec.models.sharding import whole
from specdec.ops.norm import sum_in_order
from specdec.ops.rows import marked_first, pick, select


@dataclasses.dataclass(frozen=True)
class Mlp(FeedForward):
    """Two matrices. If it is gated, the rows of `up` alternate between gate and value."""

    width: int
    activation: str = "silu"
    gated: bool = True
    bias: bool = False

    def declare(self, stream: ResidualStream) -> Arrays:
        axis = Axis("mlp", self.width, pads=True)
        up = stream.reader(self.width * (1 + self.gated), axis, self.bias)
        down = stream.writer("down", self.width, axis, self.bias)
        return {"mlp_norm": stream.norm(), "up": up, **down}

    def __call__(self, weights: Weights, hidden: Hidden, residual: Hidden) -> Hidden:
        return weights.add("down", self.inner(weights, hidden), residual)

    def inner(self, weights: Weights, hidden: Hidden) -> Array:
        norm = weights.norm("mlp_norm")
        return weights.dense("up", hidden, norm=norm, activation=self.activation, gated=self.gated)


@dataclasses.dataclass(frozen=True)
class Experts(FeedForward):
    """A mixture of `count` MLPs, of which a router picks `per_token` for each token.

    No token is dropped, and the weights of an expert that no token chose are not read.
    """

    expert: Mlp
    count: int
    per_token: int

    def declare(self, stream: ResidualStream) -> Arrays:
        own = self.expert.declare(stream)
        shared = {"mlp_norm": own.pop("mlp_norm"), "router": stream.reader(self.count, None)}
        return shared | {"experts": (own,) * self.count}

    def __call__(self, weights: Weights, hidden: Hidden, residual: Hidden) -> Hidden:
        norm = weights.norm("mlp_norm")
        scores = weights.dense("router", hidden, norm=norm, out_dtype=jnp.float32)
        odds = jnp.exp(scores - scores.max(-1, keepdims=True))
        shares = odds / sum_in_order(odds, -1)[..., None]
        _, best = lax.top_k(scores, self.per_token)
        live = weights.count is None or jnp.arange(hidden.shape[1]) < weights.count[:, None]

        def output(own: Weights, hidden: Hidden) -> Hidden:
            return own.dense("down", self.expert.inner(own, hidden), out_dtype=jnp.float32)

        def add(index: int, chosen: Array, total: Hidden) -> Hidden:
            arrays = weights.arrays | weights.arrays["experts"][index]
            own = dataclasses.replace(weights, arrays=arrays)
            if weights.native:
                # The kernels compute only a row's first tokens, so the chosen ones move there.
                own = dataclasses.replace(own, count=chosen.sum(1))
                moved = output(own, pick(hidden, marked_first(chosen)))
                outputs = pick(moved, jnp.cumsum(chosen, 1) - 1)
            else:
                outputs = output(own, hidden)
            return select(chosen, total + shares[..., index, None] * outputs, total)

        total = jnp.zeros(hidden.shape, jnp.float32)
        for index in range(self.count):
            chosen = live & (best == index).any(-1)
            step = functools.partial(add, index, chosen)
            # The sum passes through each branch, so that all devices of a mesh reach the experts'
            # all-reduces in one order.
            total = (
                step(total) if weights.native else lax.cond(chosen.any(), step, lambda t: t, total)
            )
        return residual + whole(total).astype(residual.dtype)
