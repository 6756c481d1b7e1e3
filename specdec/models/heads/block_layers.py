"""The sublayers of a block head. They differ from a target's in where the context comes from.

The target's hidden states give the context's keys and values directly, in every layer. Only the
block itself, which is the last token and some mask tokens, passes through the layers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from specdec import ops
from specdec.models.attention import Attention
from specdec.models.config import TransformerConfig
from specdec.models.feed_forward import Mlp
from specdec.models.layers import Arrays, Hidden, Layer, Weights
from specdec.models.parameters import Parameter, ResidualStream, module
from specdec.models.sharding import whole


@dataclasses.dataclass(frozen=True)
class Convolution:
    """DFlash 2's causal convolutions along the block, one before a sublayer and one after it.

    Each token adds a term of its own to the kernels, which `group` neighbouring channels share.
    """

    size: int
    group: int

    def declare(self, stream: ResidualStream, name: str) -> Arrays:
        terms = 2 * self.size * (stream.width // self.group)
        return {
            f"{name}_kernel": module(Parameter("plain", (2, self.size, stream.width))),
            f"{name}_kernel_terms": stream.reader(terms, None),
        }

    def around(
        self, weights: Weights, name: str, hidden: Hidden, sublayer: Callable[[Hidden], Hidden]
    ) -> Hidden:
        """What `sublayer`, which has no norm and no residual, adds to the residual stream."""
        normed = ops.normalize(hidden, weights.norm(f"{name}_norm"))
        terms = weights.dense(f"{name}_kernel_terms", normed)
        terms = jnp.repeat(terms.reshape(*hidden.shape[:2], 2, self.size, -1), self.group, -1)
        kernels = weights.arrays[f"{name}_kernel"]["weight"] + terms

        def convolve(x: Hidden, side: int) -> Hidden:
            earlier = [jnp.pad(x, ((0, 0), (lag, 0), (0, 0))) for lag in range(self.size)]
            stacked = jnp.stack([each[:, : x.shape[1]] for each in earlier], 2)
            return (kernels[:, :, side] * stacked).sum(2).astype(hidden.dtype)

        return convolve(sublayer(convolve(normed, 0)), 1)


@dataclasses.dataclass(frozen=True)
class BlockAttention(Attention):
    """Attention from a block to the context and to itself.

    In training, the context's hidden states take the place of the cache, and the `ops.Mask` covers
    them and then the blocks.
    """

    is_causal: bool = False
    convolution: Convolution | None = None
    shares_window: bool = False
    """Whether all of a block's tokens see the context that its first one sees."""

    def declare(self, stream: ResidualStream) -> Arrays:
        own = self.convolution.declare(stream, "attention") if self.convolution else {}
        return super().declare(stream) | own

    def plan(self, layout: ops.Layout | ops.Mask, tip: Any) -> Any:
        if isinstance(layout, ops.Layout):
            layout = dataclasses.replace(
                layout, is_causal=self.is_causal, shares_window=self.shares_window
            )
        else:
            is_past = layout.positions[:, :, None] >= layout.positions[:, None, :]
            mask = layout.mask & is_past if self.is_causal else layout.mask
            ends = layout.window_ends if self.shares_window else None
            layout = ops.Mask(layout.positions, mask, ends)
        return super().plan(layout, tip)

    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        if not (weights.is_training or self.convolution):
            return super().__call__(weights, hidden, cache, plan)

        def mix(block: Hidden) -> Hidden:
            nonlocal cache
            if weights.is_training:
                both = _project(self, weights, jnp.concatenate([cache, block], 1))
                mixed = self.attend(weights, both, None, plan)[0][:, -block.shape[1] :]
            else:
                mixed, cache = self.attend(weights, _project(self, weights, block), cache, plan)
            return whole(weights.dense("out", mixed))

        if self.convolution:
            update = self.convolution.around(weights, "attention", hidden, mix)
        else:
            update = mix(ops.normalize(hidden, weights.norm("attention_norm")))
        return hidden + update, cache


@dataclasses.dataclass(frozen=True)
class ConvolvedMlp(Mlp):
    convolution: Convolution = dataclasses.field(kw_only=True)

    def declare(self, stream: ResidualStream) -> Arrays:
        return super().declare(stream) | self.convolution.declare(stream, "mlp")

    def __call__(self, weights: Weights, hidden: Hidden, residual: Hidden) -> Hidden:
        def transform(x: Hidden) -> Hidden:
            inner = weights.dense("up", x, activation=self.activation, gated=self.gated)
            return whole(weights.dense("down", inner))

        return residual + self.convolution.around(weights, "mlp", hidden, transform)


@dataclasses.dataclass(frozen=True)
class _ContextWriter(Attention):
    """Puts the context's keys and values into the cache, and leaves its hidden states alone."""

    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        # The operation needs a query. It gets one for each key-value head, whose output is unused.
        qkv = _project(self, weights, hidden)[:, :, :, -3:]
        return hidden, self.attend(weights, qkv, cache, plan)[1]


def block_stack(
    config: TransformerConfig,
    is_full_causal: bool = False,
    is_sliding_causal: bool = True,
    convolution: Convolution | None = None,
    *,
    shares_window: bool = False,
) -> tuple[Layer, ...]:
    """A block head's layers, with the sizes and settings of those of `config`.

    With `shares_window`, a window counts the tokens before the block, as in speculators.
    """

    def layer(index: int) -> Layer:
        plain = config.layer(index)
        is_causal = is_sliding_causal if config.window(index) else is_full_causal
        mixer = BlockAttention(**vars(plain.mixer), is_causal=is_causal, convolution=convolution)
        if shares_window and mixer.window:
            mixer = dataclasses.replace(mixer, window=mixer.window + 1, shares_window=True)
        if convolution is None:
            return Layer(mixer, plain.feed_forward)
        return Layer(mixer, ConvolvedMlp(**vars(plain.feed_forward), convolution=convolution))

    return tuple(map(layer, range(config.layers)))


def context_writer(layer: Layer) -> Layer:
    """What stands in for a block head's layer while the head reads context."""
    shared = {
        field.name: getattr(layer.mixer, field.name) for field in dataclasses.fields(Attention)
    }
    return Layer(_ContextWriter(**shared), None)


def _project(attention: Attention, weights: Weights, x: Hidden) -> Array:
    return attention.split_heads(weights, weights.dense("qkv", x))
