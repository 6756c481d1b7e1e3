"""Per-layer inputs: a small embedding of the token for each layer, as in Gemma 4's E2B and E4B.

They depend on nothing but the token, so any run of layers can make its own.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.errors import SpecdecError
from specdec.models.axes import Axis
from specdec.models.layers import Arrays, FeedForward, Hidden, Weights
from specdec.models.parameters import Parameter, ResidualStream, module
from specdec.models.sharding import fetch, whole


@dataclasses.dataclass(frozen=True)
class LayerInputs:
    """The mean of two parts: a row of their own table, and a projection of the usual embedding."""

    width: int

    def declare(self, stream: ResidualStream, vocab_size: int, layers: int) -> Arrays:
        size = layers * self.width
        axes = Axis("vocab", vocab_size), Axis("table_width", size)
        return {
            "inputs_table": module(Parameter("table", (vocab_size, size), axes)),
            "inputs_projection": stream.reader(size, None),
            "inputs_norm": stream.norm(self.width),
        }

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(
        self, weights: Weights, tokens: Int[Array, "B T"], embedded: Hidden
    ) -> Float[Array, "B T L width"]:
        shape, norm = (*tokens.shape, -1, self.width), weights.norm("inputs_norm")
        assert norm is not None
        own = whole(ops.embed(weights.arrays["inputs_table"]["weight"], tokens)) * self.width**0.5
        arrays, embedded = fetch({"projection": weights.arrays["inputs_projection"]}, embedded)
        weights = dataclasses.replace(weights, arrays=arrays)
        projected = weights.dense("projection", embedded, out_dtype=jnp.float32)
        projected = ops.normalize(projected.reshape(shape) * embedded.shape[-1] ** -0.5, norm)
        return ((projected + ops.rounded(own).reshape(shape)) * 0.5**0.5).astype(weights.dtype)


@dataclasses.dataclass(frozen=True)
class WithLayerInput(FeedForward):
    """Runs a feed-forward network, and then adds the layer's input, gated by the hidden state."""

    first: FeedForward
    width: int
    activation: str

    def declare(self, stream: ResidualStream) -> Arrays:
        return {
            **self.first.declare(stream),
            "input_gate": stream.reader(self.width, None),
            **stream.writer("input_out", self.width, Axis("layer_input", self.width)),
        }

    def __call__(self, weights: Weights, hidden: Hidden, residual: Hidden) -> Hidden:
        if weights.layer_input is None:
            raise SpecdecError("This layer has a per-layer input, so it cannot run without tokens.")
        hidden = self.first(weights, hidden, residual)
        gate = weights.dense("input_gate", hidden, activation=self.activation)
        return weights.add("input_out", gate * weights.layer_input, hidden)
