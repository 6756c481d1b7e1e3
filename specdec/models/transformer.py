"""The transformer behind the `Model` contract."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.contracts import Model, ModelInfo, Nodes, Scores
from specdec.errors import check_integer
from specdec.models.config import TransformerConfig
from specdec.models.layers import Block, Embedding, Head, Hidden, empty_kv
from specdec.models.sharding import fetch, whole
from specdec.pytrees import pytree, static, tree_bytes


@pytree
class KVCache:
    """Keys and values of each layer. Tentative slot `s` of a row lies at index `length + s`."""

    layers: tuple[ops.KV, ...]
    length: Int[Array, " B"]


@pytree
class Transformer(Model):
    """A decoder-only transformer. `extend` is `embed`, `run_layers` and `logits` in turn.

    Each layer has its own arrays and the layers are unrolled: on the CPU, a scan over stacked
    layers would copy their weights and caches at every pass.
    """

    params: dict[str, Any] = dataclasses.field(repr=False)
    config: TransformerConfig = static()
    native: bool = static(default=False)
    """Whether the weights are packed for the CPU kernels."""
    dtype: str = static(default="float32")
    """The type of hidden states and of the cache."""
    info: ModelInfo = static(default=ModelInfo())
    is_split: bool = static(default=False)
    """Whether the layers are split over a mesh's `model` axis."""

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def skips_dead_tokens(self) -> bool:
        return self.native

    @property
    def max_context(self) -> int:
        return self.config.max_context

    @property
    def nbytes(self) -> int:
        """The memory that the weights take."""
        return tree_bytes(self.params)

    def init_cache(self, batch: int, capacity: int, slots: int) -> KVCache:
        layers = tuple(
            empty_kv(block, self.config.head_dim, batch, capacity + slots, self.dtype)
            for block in self.params["layers"]
        )
        if not self.is_split:
            # XLA merges equal zeros, and would split a draft's cache along with its target's.
            layers = jax.tree.map(whole, layers)
        return KVCache(layers, jnp.zeros(batch, jnp.int32))

    def extend(
        self, cache: KVCache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, KVCache]:
        for tap in taps:
            check_integer("A tap", tap, 0, self.config.layers)
        states, cache = self.run_layers(self.embed(nodes), cache, nodes, range(self.config.layers))
        return Scores(self.logits(states[-1], nodes.count), tuple(states[i] for i in taps)), cache

    def commit(
        self, cache: KVCache, count: Int[Array, " B"], path: Int[Array, "B D"] | None = None
    ) -> KVCache:
        layers = cache.layers
        if path is not None and path.shape[1]:
            layers = ops.keep_path(layers, cache.length, path, count, native=self.native)
        return KVCache(layers, cache.length + count)

    def embed(self, nodes: Nodes) -> Hidden:
        """The hidden states that enter the first layer."""
        hidden = apply_module(Embedding(self.config), self._outer, nodes.tokens, nodes.positions)
        return hidden.astype(self.dtype)

    def run_layers(
        self, hidden: Hidden, cache: KVCache, nodes: Nodes, layers: Iterable[int]
    ) -> tuple[list[Hidden], KVCache]:
        """Runs the chosen layers, and leaves the caches of the others as they are.

        Returns `hidden` followed by the state after each of them.
        """
        config = self.config
        layout = ops.Layout(cache.length, nodes.start, nodes.count, nodes.parents, nodes.positions)
        angles = functools.cache(
            lambda rope: rope and rope.angles(nodes.positions, config.head_dim)
        )
        states, kvs = [hidden], list(cache.layers)
        for i in layers:
            check_integer("A layer", i, 0, config.layers - 1)
            block = Block(config, config.window(i), config.layer_scale(i), self.native)
            params, hidden = fetch(self.params["layers"][i], hidden)
            hidden, kvs[i] = apply_module(
                block, params, hidden, kvs[i], layout, angles(config.layer_rope(i))
            )
            states.append(hidden)
        return states, KVCache(tuple(kvs), cache.length)

    def logits(
        self, hidden: Hidden, count: Int[Array, " B"] | None = None
    ) -> Float[Array, "B T V"]:
        """The final norm and the head, for the first `count` states of each row."""
        return apply_module(Head(self.config), self._outer, hidden, count)

    @property
    def _outer(self) -> dict[str, Any]:
        return {name: arrays for name, arrays in self.params.items() if name != "layers"}


@functools.partial(jax.jit, static_argnums=0)
def apply_module(module: nn.Module, params: dict[str, Any], *inputs: Any) -> Any:
    """Under `jit`, so that equal layers are traced and lowered once."""
    return module.apply({"params": params}, *inputs)
