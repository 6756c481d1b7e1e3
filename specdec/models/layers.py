"""A decoder layer is a mixer, which looks at earlier tokens, and then a feed-forward network.

Each kind of sublayer is a frozen dataclass of settings that declares its parameters and applies
them. The same code decodes with a cache, given an `ops.Layout`, and trains without one, given an
`ops.Mask`.
"""

import abc
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.models.parameters import ResidualStream
from specdec.models.sharding import whole
from specdec.pytrees import pytree, static

Hidden = Float[Array, "B T H"]
Arrays = dict[str, Any]


@pytree
class Weights:
    """Some modules' arrays, ready to be applied to the live tokens of one forward pass."""

    arrays: Arrays
    count: Int[Array, " B"] | None
    """How many leading tokens of each row are live. None means all."""
    norm_eps: float = static()
    native: bool = static()
    dtype: str = static()
    is_training: bool = static(default=False)
    is_split: bool = static(default=False)
    """Whether the arrays are split over a mesh's `model` axis."""
    layer_input: Float[Array, "B T width"] | None = None
    """What a model with per-layer inputs gives this layer for these tokens."""

    def norm(self, name: str) -> ops.Norm | None:
        """The norm of that name, if the layer has one. One with a bias is a LayerNorm."""
        if (arrays := self.arrays.get(name)) is None:
            return None
        return ops.Norm(arrays["weight"], arrays.get("bias"), self.norm_eps, "bias" in arrays)

    def dense(self, name: str, x: Array, **options: Any) -> Array:
        """`ops.linear` with a module's matrix, its bias and any LoRA update."""
        arrays, x = self.arrays[name], x.astype(self.dtype)
        weight, bias = arrays["weight"], arrays.get("bias")
        if self.is_training and (norm := options.pop("norm", None)):
            x = ops.normalize(x, norm)  # Once, for all the products below.
        if "lora_in" in arrays:
            narrow = ops.linear(x, arrays["lora_in"])
            bias = ops.linear(narrow, arrays["lora_out"], bias=bias, out_dtype=jnp.float32)
        elif self.is_training and options.get("gated") and bias is None:
            # On the CPU, interleaving gate and value costs more in activations than in weights.
            gate = ops.linear(x, weight[:, 0::2], activation=options["activation"])
            return gate * ops.linear(x, weight[:, 1::2])
        return ops.linear(x, weight, count=self.count, bias=bias, **options)

    def add(self, name: str, x: Array, residual: Hidden) -> Hidden:
        """Projects `x` into the residual stream, through the module's output norm if it has one."""
        if (norm := self.norm(f"{name}_norm")) is None:
            return whole(self.dense(name, x, residual=residual, out_dtype=residual.dtype))
        return residual + ops.normalize(whole(self.dense(name, x)), norm).astype(residual.dtype)


class Sublayer(abc.ABC):
    @abc.abstractmethod
    def declare(self, stream: ResidualStream) -> Arrays:
        """Its modules by name, with a `Parameter` for each array."""


class Mixer(Sublayer):
    """Carries information from earlier tokens, and so has a cache."""

    @abc.abstractmethod
    def init_cache(self, arrays: Arrays, batch: int, capacity: int, slots: int, dtype: str) -> Any:
        """Sized by `arrays`, whose heads or channels a mesh may have padded."""

    @abc.abstractmethod
    def plan(self, layout: ops.Layout | ops.Mask, tip: Int[Array, " B"] | None) -> Any:
        """What a pass computes once for all equal mixers. `tip` is that of the `KVCache`."""

    @abc.abstractmethod
    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        """`hidden` with the mixer's output added, and the cache, which is None in training."""


class FeedForward(Sublayer):
    """Works on each token alone."""

    @abc.abstractmethod
    def __call__(self, weights: Weights, hidden: Hidden, residual: Hidden) -> Hidden:
        """`residual` plus the output for `hidden`."""


@dataclasses.dataclass(frozen=True)
class Layer:
    """Either half may be missing: Mamba has no feed-forward, and early exit skips sublayers."""

    mixer: Mixer | None
    feed_forward: FeedForward | None
    parallel: bool = False
    """Both halves read the layer's input."""

    def declare(self, stream: ResidualStream) -> Arrays:
        halves = filter(None, (self.mixer, self.feed_forward))
        return {name: part for half in halves for name, part in half.declare(stream).items()}

    def matrices(self) -> list[str]:
        """The names of its modules that hold one matrix, in the order of their declaration."""
        modules = self.declare(ResidualStream(1)).items()
        return [name for name, x in modules if "weight" in x and x["weight"].kind == "matrix"]

    @functools.partial(jax.jit, static_argnums=0)  # Equal layers are traced and lowered once.
    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        mixed, cache = self.mixer(weights, hidden, cache, plan) if self.mixer else (hidden, cache)
        if self.feed_forward:
            mixed = self.feed_forward(weights, hidden if self.parallel else mixed, mixed)
        return mixed, cache
