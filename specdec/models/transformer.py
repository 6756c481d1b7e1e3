"""The one decoder stack, behind the `Model` contract."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.contracts import ROOT, HeadStart, Model, ModelInfo, Nodes, Scores
from specdec.errors import check_integer
from specdec.models.config import TransformerConfig
from specdec.models.layers import Hidden, Layer, Weights
from specdec.models.long_context import DynamicRope, LongRope
from specdec.models.recurrence import Path, Recurrence
from specdec.models.sharding import fetch, mesh_of, whole
from specdec.pytrees import pytree, static, tree_bytes


@pytree
class KVCache:
    """Each layer's cache. With attention, tentative slot `s` of a row lies at `length + s`."""

    layers: tuple[Any, ...]
    """An `ops.KV`, a `Recurrence`, or None for a layer that never runs or shares another's."""
    length: Int[Array, " B"]
    tip: Int[Array, " B"] | None = None
    """With recurrent layers: the slot that all of them scored last, or else `ROOT`."""
    regime: Int[Array, " B"] | None = None
    """With rope scaling that depends on the text's length. See `Model.regime`."""


@pytree
class Transformer(Model):
    """An embedding, a stack of `(mixer, feed-forward)` layers, and an output head.

    `extend` is `embed`, `run_layers` and `logits` in turn. Each layer has its own arrays and the
    layers are unrolled: on the CPU, a scan over stacked layers would copy their weights and caches
    at every pass.
    """

    params: dict[str, Any] = dataclasses.field(repr=False)
    config: TransformerConfig = static()
    native: bool = static(default=False)
    """Whether the weights are packed for the CPU kernels."""
    dtype: str = static(default="float32")
    """The type in which matrices are applied, and by default that of keys and values."""
    info: ModelInfo = static(default=ModelInfo())
    is_split: bool = static(default=False)
    """Whether the layers are split over a mesh's `model` axis."""
    kv_cache: str | None = static(default=None)
    """The type of keys and values, where it is not `dtype`."""

    @property
    def loaded_dtype(self) -> str | None:
        """The `dtype` that loads a model like this. On the CPU kernels it varies by matrix."""
        return None if self.native else self.kv_cache or self.dtype  # Float16 has float32 states.

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def skips_dead_tokens(self) -> bool:
        return self.native

    @property
    def is_paged(self) -> bool:
        return True

    @property
    def max_context(self) -> int:
        return self.config.max_context

    @property
    def nbytes(self) -> int:
        """The memory that the weights take."""
        return tree_bytes(self.params)

    @property
    def hidden_dtype(self) -> str:
        """The type of the residual stream."""
        return self.config.residual_dtype or self.dtype

    def with_arrays(self, arrays: Mapping[str, Any]) -> "Transformer":
        """A model with copies of these weights, in this one's formats and on its devices.

        `arrays` are as in `from_arrays`. With XLA's floats, it also works under `jit` and `grad`.
        """
        # The families' files lie above the models, so they are imported only now.
        return importlib.import_module("specdec.checkpoints.arrays").with_arrays(self, arrays)

    def init_cache(self, batch: int, capacity: int, slots: int) -> KVCache:
        layers = tuple(
            self._mixer(i).init_cache(arrays, batch, capacity, slots, self.kv_cache or self.dtype)
            for i, arrays in enumerate(self.params["layers"])
        )
        if not (self.is_split or self.native) and (mesh := mesh_of(self.params)) is not None:
            # XLA merges equal zeros, and would split a draft's cache along with its target's.
            layers = jax.tree.map(lambda x: whole(x, mesh), layers)
        tip = jnp.full(batch, ROOT, jnp.int32) if self.config.is_recurrent else None
        zeros = jnp.zeros(batch, jnp.int32)
        return KVCache(layers, zeros, tip, self.regime(zeros, zeros))

    @property
    def rereads_at(self) -> int | None:
        return self._long_rope and self._long_rope.rereads_at

    def regime(self, prompt_length: Any, text_length: Any) -> Any:
        return self._long_rope and self._long_rope.regime(prompt_length, text_length)

    def with_regime(self, cache: KVCache, regime: Int[Array, " B"]) -> KVCache:
        return dataclasses.replace(cache, regime=regime)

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
        if path is not None and not path.shape[1]:
            return cache
        layers, tip = dict(enumerate(cache.layers)), cache.tip
        # A chain's keys and values already lie where they belong.
        if path is not None:
            kvs = {i: kv for i, kv in layers.items() if isinstance(kv, ops.KV)}
            moved = ops.keep_path([*kvs.values()], cache.length, path, count, native=self.native)
            layers.update(zip(kvs, moved, strict=True))
        recurrent = {i: self._mixer(i) for i, x in layers.items() if isinstance(x, Recurrence)}
        for mixer in dict.fromkeys(recurrent.values()):
            own = [i for i in recurrent if recurrent[i] == mixer]
            caches, arrays = [layers[i] for i in own], [self.params["layers"][i] for i in own]
            kept = mixer.commit(caches, arrays, Path.of(caches[0], path, count, tip), self.native)
            layers.update(zip(own, kept, strict=True))
        if tip is not None:
            tip = jnp.where(count > 0, ROOT, tip)
        return KVCache(tuple(layers.values()), cache.length + count, tip, cache.regime)

    def rewind_cache(self, cache: KVCache, length: Int[Array, " B"]) -> KVCache | None:
        # A ring has overwritten its old entries, and a recurrent state has absorbed them.
        keeps_all = isinstance(cache, KVCache) and all(
            layer is None or (isinstance(layer, ops.KV) and not layer.is_ring)
            for layer in cache.layers
        )
        return dataclasses.replace(cache, length=length) if keeps_all else None

    def embed(self, nodes: Nodes, *, raw: bool = False) -> Hidden:
        """The hidden states that enter the first layer."""
        if raw:
            return whole(ops.embed(self.params["embedding"]["weight"], nodes.tokens))
        return _embed(self.config, self._outer, nodes.tokens, nodes.positions).astype(
            self.hidden_dtype
        )

    def layer_inputs(self, nodes: Nodes | None) -> Sequence[Array | None]:
        """Each layer's own embedding of the tokens, or None if there is none."""
        if self.config.layer_inputs is None or nodes is None:
            return [None] * self.config.layers
        weights = self.weights(self._outer, nodes.count)
        inputs = self.config.layer_inputs(weights, nodes.tokens, self.embed(nodes))
        return jnp.unstack(inputs, axis=2)

    def run_layers(
        self,
        hidden: Hidden,
        cache: KVCache,
        nodes: Nodes,
        layers: Iterable[int],
        kind: Callable[[Layer], Layer] | None = None,
    ) -> tuple[list[Hidden], KVCache]:
        """Runs the chosen layers, and leaves the caches of the others as they are.

        `kind` may put something else in each layer's place, such as half of it. Returns `hidden`
        followed by the state after each of the layers.
        """
        place = cache.length, nodes.start, nodes.count, nodes.parents, nodes.positions
        layout = ops.Layout(*place, is_chain=nodes.is_chain, regime=cache.regime)
        plan = functools.cache(lambda mixer: mixer and mixer.plan(layout, cache.tip))
        states, caches, tip = [hidden], list(cache.layers), cache.tip
        inputs = self.layer_inputs(nodes)
        for i in layers:
            check_integer("A layer", i, 0, self.config.layers - 1)
            layer = kind(self.config.layer(i)) if kind else self.config.layer(i)
            arrays, hidden = fetch(self.params["layers"][i], hidden)
            weights = dataclasses.replace(self.weights(arrays, nodes.count), layer_input=inputs[i])
            owner = self.config.cache_owner(i)
            hidden, caches[owner] = layer(weights, hidden, caches[owner], plan(layer.mixer))
            states.append(hidden)
        if tip is not None:
            # After a partial pass the layers' latest states differ, so the next pass must replay.
            is_whole = kind is None and len(states) > self.config.layers
            last = nodes.start + nodes.count - 1 if is_whole else ROOT
            tip = jnp.where(nodes.count > 0, last, tip)
        return states, KVCache(tuple(caches), cache.length, tip, cache.regime)

    def logits(
        self, hidden: Hidden, count: Int[Array, " B"] | None = None, *, raw: bool = False
    ) -> Float[Array, "B T V"]:
        """The final norm and the output head, for the first `count` states of each row."""
        weights = self.weights(self._outer, count)
        if self.config.residual_dtype is None:  # Training picks its precision by that of `hidden`.
            weights = dataclasses.replace(weights, dtype=hidden.dtype.name)
        if raw:
            return whole(weights.dense(self.config.output_table, hidden, out_dtype=jnp.float32))
        return _logits(self.config, weights, hidden)

    def weights(self, arrays: dict[str, Any], count: Int[Array, " B"] | None = None) -> Weights:
        """`arrays`, applied in this model's precision."""
        eps = self.config.norm_eps
        return Weights(arrays, count, eps, self.native, self.dtype, is_split=self.is_split)

    @property
    def _long_rope(self) -> Any:
        ropes = (getattr(self.config, name, None) for name in ("rope", "window_rope"))
        return next((rope for rope in ropes if isinstance(rope, DynamicRope | LongRope)), None)

    @property
    def _outer(self) -> dict[str, Any]:
        return {name: arrays for name, arrays in self.params.items() if name != "layers"}

    def _mixer(self, layer: int) -> Any:
        return self.config.layer(layer).mixer


@functools.partial(jax.jit, static_argnums=0)
def _embed(config: TransformerConfig, arrays: Any, tokens: Array, positions: Array) -> Hidden:
    hidden = ops.rounded(ops.embed(arrays["embedding"]["weight"], tokens) * config.embedding_scale)
    if config.has_position_table:
        # Clipped, since a draft may run past the last position.
        hidden += jnp.take(arrays["positions"]["weight"], positions, axis=0, mode="clip")
    return whole(hidden)


@functools.partial(jax.jit, static_argnums=0)
def _logits(config: TransformerConfig, weights: Weights, hidden: Hidden) -> Array:
    norm, cap = weights.norm("final_norm"), config.logit_cap
    logits = weights.dense(config.output_table, hidden, norm=norm, out_dtype=jnp.float32)
    return whole(logits if cap is None else ops.rounded(cap * jnp.tanh(logits / cap)))
