"""The feed-forward networks: an MLP, and a mixture of them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.errors import check_integer
from specdec.models.axes import Axis, Blocks
from specdec.models.layers import Arrays, FeedForward, Hidden, Weights
from specdec.models.parameters import Parameter, ResidualStream, module
from specdec.models.sharding import DATA, MODEL, whole
from specdec.ops.grids import GROUP

Route = tuple[Int[Array, "B T K"], Float[Array, "B T K"]]
"""Each token's experts, and their shares of its output."""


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

    No token is dropped, and the weights of an expert that no token chose are not read. A family
    that arranges the parts in another way can use `declare_mixture`, `route` and `mix`.
    """

    expert: Mlp
    count: int
    per_token: int
    renormalize: bool = False
    """The softmax is over the chosen experts only, so their shares add up to 1."""
    router_bias: bool = False
    clamp: ops.ClampedSwiglu | None = None
    """Replaces the activation of `expert`."""
    shared: Mlp | None = None
    """One more expert, which every token uses as far as a sigmoid gate lets it."""

    def __post_init__(self) -> None:
        check_integer("The experts per token", self.per_token, 1, self.count)

    def declare(self, stream: ResidualStream) -> Arrays:
        modules = {"mlp_norm": stream.norm(), **self.declare_mixture(stream)}
        if self.shared:
            gate = module(Parameter("gate", (1, stream.width)))
            modules |= self.shared.declare(stream) | {"shared_gate": gate}
        return modules

    def __call__(self, weights: Weights, hidden: Hidden, residual: Hidden) -> Hidden:
        norm, total = weights.norm("mlp_norm"), residual
        if self.shared:
            gate = weights.dense("shared_gate", hidden, norm=norm, out_dtype=jnp.float32)
            inner = self.shared.inner(weights, hidden)
            output = whole(weights.dense("down", inner, out_dtype=jnp.float32))
            total += jax.nn.sigmoid(gate) * output
        route = self.route(weights, hidden, norm)
        return self.mix(weights, hidden, norm, route, total).astype(residual.dtype)

    def declare_mixture(self, stream: ResidualStream) -> Arrays:
        """The modules that `route` and `mix` apply."""
        count, inner, width = self.count, self.expert.width, stream.width
        # Every device takes a part of every expert, so all are busy whichever ones are chosen.
        axis = Blocks("mlp", inner, pads=True, block=GROUP)
        outputs, active = inner * (1 + self.expert.gated), self.per_token / count
        up = Parameter("stack", (count, outputs, width), (None, axis, None), active)
        down = Parameter("stack", (count, width, inner), (None, None, axis), active)
        return {
            "router": module(Parameter("gate", (count, width)), self.router_bias),
            "experts_up": module(up, self.expert.bias),
            "experts_down": module(down, self.expert.bias),
        }

    def route(self, weights: Weights, hidden: Hidden, norm: ops.Norm | None) -> Route:
        scores = weights.dense("router", hidden, norm=norm, out_dtype=jnp.float32)
        best, chosen = lax.top_k(scores, self.per_token)
        top = lax.stop_gradient(best[..., :1])
        total = ops.ordered_sum(jnp.exp((best if self.renormalize else scores) - top))
        return chosen, jnp.exp(best - top) / total[..., None]

    def mix(
        self,
        weights: Weights,
        hidden: Hidden,
        norm: ops.Norm | None,
        route: Route,
        residual: Hidden | None = None,
    ) -> Hidden:
        """`residual` plus the chosen experts' outputs for `norm(hidden)`, in float32."""
        up, down = weights.arrays["experts_up"], weights.arrays["experts_down"]
        stacks = ops.ExpertWeights(
            up["weight"],
            down["weight"],
            up.get("bias"),
            down.get("bias"),
            self.clamp or self.expert.activation,
            self.expert.gated,
        )
        x = hidden.astype(weights.dtype)
        if not weights.is_split:
            options: dict[str, Any] = dict(count=weights.count, norm=norm, residual=residual)
            return whole(ops.experts(x, *route, stacks, **options))
        total = _mix_on_mesh(x if norm is None else ops.normalize(x, norm), route, stacks)
        return total if residual is None else total + residual


def _mix_on_mesh(x: Hidden, route: Route, stacks: ops.ExpertWeights) -> Hidden:
    """Each device groups its own rows and applies its own part of the experts.

    Left to itself, XLA would gather the tokens of all rows to sort them.
    """

    def on_device(x: Hidden, route: Route, own: ops.ExpertWeights) -> Hidden:
        if isinstance(own.down, ops.Quantized):  # It still states the inputs of all devices.
            down = dataclasses.replace(own.down, inputs=own.down.scales.shape[1] * own.down.group)
            own = dataclasses.replace(own, down=down)
        if own.down_bias is not None:
            once = jnp.where(lax.axis_index(MODEL) == 0, own.down_bias, 0)
            own = dataclasses.replace(own, down_bias=once)
        return lax.psum(ops.experts(x, *route, own), MODEL)

    mesh = jax.typeof(jax.tree.leaves(stacks)[0]).sharding.mesh
    rows = PartitionSpec(DATA if len(x) % mesh.shape[DATA] == 0 else None)
    parts: dict[str, Any] = {
        "up": PartitionSpec(None, None, MODEL),
        "down": PartitionSpec(None, MODEL),
        "up_bias": PartitionSpec(None, MODEL),
        "down_bias": PartitionSpec(),
    }
    specs = rows, rows, dataclasses.replace(stacks, **parts)
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return mapped(x, route, stacks)
