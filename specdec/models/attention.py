"""Grouped-query attention as a mixer."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specdec import ops
from specdec.errors import SpecdecError
from specdec.models.axes import Heads
from specdec.models.layers import Arrays, Hidden, Mixer, Weights
from specdec.models.parameters import Parameter, ResidualStream, module
from specdec.models.rotary import Rope
from specdec.models.sharding import is_on_tpu
from specdec.ops.pages import PAGE
from specdec.ops.platforms import platform

_TPU_LANES = 128


@dataclasses.dataclass(frozen=True)
class Attention(Mixer):
    """Three operations, with no arithmetic between them. `TransformerConfig` explains most fields.

    The rows of `qkv` go by key-value head: its queries, its key, its value.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None
    soft_cap: float | None = None
    head_norms: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False
    """Each head learns a score that takes part in the softmax, but has no value."""
    value_norm: bool = False
    """Normalises each value, with no weight."""
    key_is_value: bool = False
    """One projection makes both, before their norms. The module `qk` takes the place of `qkv`."""

    @property
    def kv_parts(self) -> int:
        """How many vectors each key-value head projects besides its queries."""
        return 1 if self.key_is_value else 2

    @property
    def projection(self) -> str:
        """The name of the module that makes them all."""
        return "qkv"[: 1 + self.kv_parts]

    def declare(self, stream: ResidualStream) -> Arrays:
        queries = Heads("heads", self.kv_heads, queries=self.heads // self.kv_heads)
        fused = dataclasses.replace(queries, kv_parts=self.kv_parts)
        rows = (self.heads + self.kv_parts * self.kv_heads) * self.head_dim
        modules = {
            "attention_norm": stream.norm(),
            self.projection: stream.reader(rows, fused, self.qkv_bias),
            **stream.writer("out", self.heads * self.head_dim, queries, self.out_bias),
        }
        if self.head_norms:
            modules["query_norm"] = stream.norm(self.head_dim)
        if self.head_norms and self.kv_parts:
            modules["key_norm"] = stream.norm(self.head_dim)
        if self.sinks:
            modules["sinks"] = module(Parameter("plain", (self.heads,), (queries,)))
        return modules

    def init_cache(self, arrays: Arrays, batch: int, capacity: int, slots: int, dtype: str) -> Any:
        kept = min(capacity, self.window or capacity)
        # Unless the cache fills whole tiles, a TPU keeps copying it from one layout to another.
        tile = _TPU_LANES if is_on_tpu(arrays) else 1
        entries = max(tile, PAGE if platform() == "gpu" else 1)  # The kernel reads whole pages.
        sizes = kept + slots + -(kept + slots) % entries, self.head_dim + -self.head_dim % tile
        shape = (batch, self._kv_heads(arrays), *sizes)
        return ops.KV(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), is_ring=kept < capacity)

    def plan(self, layout: ops.Layout | ops.Mask, tip: Any) -> Any:
        regime = getattr(layout, "regime", None)
        return layout, self.rope and self.rope.angles(layout.positions, self.head_dim, regime)

    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        qkv = weights.dense(self.projection, hidden, norm=weights.norm("attention_norm"))
        mixed, cache = self.attend(weights, self.split_heads(weights, qkv), cache, plan)
        return weights.add("out", mixed, hidden), cache

    def split_heads(self, weights: Weights, qkv: Array) -> Array:
        """The output of the projection, shaped as for `ops.attention`."""
        return qkv.reshape(*qkv.shape[:2], self._kv_heads(weights.arrays), -1, self.head_dim)

    def attend(self, weights: Weights, qkv: Array, cache: Any, plan: Any) -> tuple[Array, Any]:
        """What lies between the two projections. `qkv` is shaped as for `ops.attention`."""
        layout, angles = plan
        unit_norm = ops.Norm(jnp.ones(self.head_dim, jnp.float32), eps=weights.norm_eps)
        sinks = weights.arrays["sinks"]["weight"].reshape(qkv.shape[2], -1) if self.sinks else None
        return ops.attention(
            qkv,
            cache,
            layout,
            native=weights.native,
            scale=self.scale,
            rotary=angles,
            query_norm=weights.norm("query_norm"),
            key_norm=weights.norm("key_norm"),
            value_norm=unit_norm if self.value_norm else None,
            window=self.window,
            soft_cap=self.soft_cap,
            sinks=sinks,
            kv_parts=self.kv_parts,
            is_split=weights.is_split,
        )

    def _kv_heads(self, arrays: Arrays) -> int:
        """Counted from the matrices, since a mesh with more devices than heads copies them."""
        rows = arrays[self.projection]["weight"].shape[1] - arrays["out"]["weight"].shape[0]
        return rows // (self.kv_parts * self.head_dim)


@dataclasses.dataclass(frozen=True)
class SharedAttention(Attention):
    """Has only queries, in the module `q`, and reads the KV cache of the layer `source`.

    That layer must have the same heads and window, and must have seen the same tokens.
    """

    source: int = dataclasses.field(kw_only=True)

    @property
    def kv_parts(self) -> int:
        return 0

    def init_cache(self, arrays: Arrays, batch: int, capacity: int, slots: int, dtype: str) -> Any:
        return None

    def plan_after(self, length: Int[Array, " B"], active: Bool[Array, " B"]) -> Any:
        """A plan for tokens that have no entry in the cache, as a drafter's have none.

        All of a row's tokens stand at position `length`, and see what the last committed one saw.
        """
        last, count = jnp.maximum(length - 1, 0), (active & (length > 0)).astype(jnp.int32)
        root = jnp.full((len(length), 1), -1, jnp.int32)
        layout = ops.Layout(last, jnp.zeros_like(last), count, root, last[:, None])
        return layout, self.rope and self.rope.angles(length[:, None], self.head_dim)

    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        if cache is None:
            raise SpecdecError(
                f"This layer reads the keys and values of layer {self.source}, which did not run."
            )
        queries = weights.dense("q", hidden, norm=weights.norm("attention_norm"))
        # Tokens that share a position, as after `plan_after`, are more queries of one token.
        rows, heads, positions = len(hidden), cache.keys.shape[1], plan[0].positions.shape[1]
        shape = (rows, positions, hidden.shape[1] // positions, heads, -1)
        folded = queries.reshape(shape).swapaxes(2, 3)
        mixed, _ = self.attend(
            weights, folded.reshape(rows, positions, heads, -1, self.head_dim), cache, plan
        )
        mixed = mixed.reshape(folded.shape).swapaxes(2, 3).reshape(queries.shape)
        return weights.add("out", mixed, hidden), cache
