"""The transformer behind the `Model` contract."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.contracts import HeadStart, Nodes, Scores
from specdec.errors import check_integer
from specdec.models.layers import Block, Embedding, Head, Hidden, empty_kv
from specdec.models.sharding import fetch
from specdec.models.stack import Stack
from specdec.pytrees import pytree


@pytree
class KVCache:
    """Keys and values of each layer. Tentative slot `s` of a row lies at index `length + s`."""

    layers: tuple[ops.KV, ...]
    length: Int[Array, " B"]


@pytree
class Transformer(Stack):
    """A decoder-only transformer. `extend` is `embed`, `run_layers` and `logits` in turn.

    Each layer has its own arrays and the layers are unrolled: on the CPU, a scan over stacked
    layers would copy their weights and caches at every pass.
    """

    def init_cache(self, batch: int, capacity: int, slots: int) -> KVCache:
        layers = tuple(
            empty_kv(block, self.config.head_dim, batch, capacity + slots, self.dtype)
            for block in self.params["layers"]
        )
        return KVCache(self._placed(layers), jnp.zeros(batch, jnp.int32))

    def extend(
        self, cache: KVCache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, KVCache]:
        return self.resume(HeadStart(cache, self.embed(nodes), 0), nodes, taps)

    def resume(
        self, begun: HeadStart, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, KVCache]:
        first, last = begun.layers, self.config.layers
        for tap in taps:
            check_integer("A tap", tap, 0, last)
        if any(tap < first for tap in taps):
            return self.extend(begun.cache, nodes, taps)
        states, cache = self.run_layers(begun.hidden, begun.cache, nodes, range(first, last))
        tapped = tuple(states[tap - first] for tap in taps)
        return Scores(self.logits(states[-1], nodes.count), tapped), cache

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
        self,
        hidden: Hidden,
        cache: KVCache,
        nodes: Nodes,
        layers: Iterable[int],
        kind: Callable[..., Block] = Block,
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
            block = kind(config, config.window(i), config.layer_scale(i), self.native)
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


@functools.partial(jax.jit, static_argnums=0)
def apply_module(module: nn.Module, params: dict[str, Any], *inputs: Any) -> Any:
    """Under `jit`, so that equal layers are traced and lowered once."""
    return module.apply({"params": params}, *inputs)
