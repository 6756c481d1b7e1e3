"""Keeps measured costs up to date while decoding.

On a shared machine, memory bandwidth can halve or double within seconds, and a long context adds
to every pass. The best size for a tree changes with both.
"""

import dataclasses
from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from specdec.drafters.adaptive.costs import Costs, replace_costs
from specdec.drafters.adaptive.pass_times import ROOFLINE_POWER
from specdec.ops.clock import read_clock
from specdec.pytrees import pytree

_Part = TypeVar("_Part")
# Variances of logarithms, for memory and for arithmetic. A busy host slows both, but memory more.
_FIRST_DOUBT = ((0.09, 0.02), (0.02, 0.02))
_DRIFT = ((6e-4, 3e-4), (3e-4, 3e-4))
_NOISE = 0.05
_LARGEST_SURPRISE = 0.7
"""As a logarithm. It limits what one interrupted pass can do."""


@pytree
class Gauge:
    """The seconds of a pass's two limits, which a Kalman filter fits to the passes' real times."""

    roofline: Float[Array, " 2"]
    doubt: Float[Array, "2 2"]
    began: UInt32[Array, " B"]

    @classmethod
    def of(cls, costs: Costs, batch: int) -> "Gauge":
        roofline = jnp.asarray(costs.roofline, jnp.float32)
        return cls(roofline, jnp.array(_FIRST_DOUBT), jnp.zeros(batch, jnp.uint32))

    def repriced(self, part: _Part, measured: Costs) -> _Part:
        """`part`, with current widths wherever it holds the `measured` costs."""
        tokens = (measured.batch_size or 1) * jnp.arange(1, len(measured.widths) + 1)
        seconds = self._terms(tokens).sum(-1) ** (1 / ROOFLINE_POWER)

        def current(costs: Costs) -> Costs:
            if costs.roofline is None:
                return costs
            same = jnp.array_equal(costs.roofline, jnp.asarray(measured.roofline))
            widths = jnp.where(same, seconds / seconds[0], costs.widths)
            return dataclasses.replace(costs, widths=widths)

        return replace_costs(part, current)

    def start(self, count: Int[Array, " B"]) -> tuple[Int[Array, " B"], "Gauge"]:
        """The pass must use the `count` that is returned, so that it comes after the reading."""
        count, now = read_clock(count)
        return count, dataclasses.replace(self, began=now)

    def stop(self, tokens: Int[Array, ""], accepted: Int[Array, " B"]) -> "Gauge":
        """After a pass over that many tokens in all. Each limit answers for its share of it."""
        seconds = 1e-6 * jnp.maximum(read_clock(accepted)[1] - self.began, 1)[0]
        terms = self._terms(tokens)
        surprise = jnp.log(seconds) - jnp.log(terms.sum()) / ROOFLINE_POWER
        surprise = jnp.clip(surprise, -_LARGEST_SURPRISE, _LARGEST_SURPRISE)
        shares, doubt = terms / terms.sum(), self.doubt + jnp.array(_DRIFT)
        pull = (doubt * shares).sum(1)
        gain = pull / ((pull * shares).sum() + _NOISE)
        roofline = self.roofline * jnp.exp(gain * surprise)
        return Gauge(roofline, doubt - gain[:, None] * pull, self.began)

    def _terms(self, tokens: Array) -> Float[Array, "*batch 2"]:
        return (self.roofline * jnp.stack([jnp.ones_like(tokens), tokens], -1)) ** ROOFLINE_POWER
