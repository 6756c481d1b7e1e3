"""Feed-forward networks that are made of others."""

import dataclasses

from specdec import ops
from specdec.models.feed_forward import Experts, Mlp
from specdec.models.layers import Arrays, FeedForward, Hidden, Weights
from specdec.models.parameters import Parameter, ResidualStream, module


@dataclasses.dataclass(frozen=True)
class Scaled(FeedForward):
    """Runs a feed-forward network, and then multiplies the whole residual stream by one number."""

    first: FeedForward

    def declare(self, stream: ResidualStream) -> Arrays:
        return self.first.declare(stream) | {"layer_scale": module(Parameter("plain", (1,)))}

    def __call__(self, weights: Weights, hidden: Hidden, residual: Hidden) -> Hidden:
        scale = weights.arrays["layer_scale"]["weight"]
        return ops.rounded(self.first(weights, hidden, residual) * scale).astype(residual.dtype)


@dataclasses.dataclass(frozen=True)
class MlpBesideExperts(FeedForward):
    """Gemma 4's mixture. An MLP and the experts each have a norm before and after them.

    Their sum is normalised once more. The router has a norm too, and a factor for each expert.
    """

    mlp: Mlp
    experts: Experts

    def declare(self, stream: ResidualStream) -> Arrays:
        norms = ("down_norm", "router_norm", "experts_norm", "mixture_norm", "sum_norm")
        return {
            **self.mlp.declare(stream),
            **self.experts.declare_mixture(stream),
            "expert_scales": module(Parameter("plain", (self.experts.count,))),
            **dict.fromkeys(norms, stream.norm()),
        }

    def __call__(self, weights: Weights, hidden: Hidden, residual: Hidden) -> Hidden:
        def norm(name: str, factor: float = 1.0) -> ops.Norm:
            return ops.Norm(weights.arrays[name]["weight"] * factor, eps=weights.norm_eps)

        router_norm = norm("router_norm", hidden.shape[-1] ** -0.5)
        chosen, shares = self.experts.route(weights, hidden, router_norm)
        shares *= weights.arrays["expert_scales"]["weight"][chosen]
        mixture = self.experts.mix(weights, hidden, norm("experts_norm"), (chosen, shares))
        total = self.mlp(weights, hidden, ops.normalize(mixture, norm("mixture_norm")))
        return residual + ops.normalize(total, norm("sum_norm")).astype(residual.dtype)
