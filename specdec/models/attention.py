"""Grouped-query attention as a mixer."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from specdec import ops
from specdec.models.axes import Heads
from specdec.models.layers import Arrays, Hidden, Mixer, Weights
from specdec.models.parameters import ResidualStream
from specdec.models.rotary import Rope
from specdec.models.sharding import is_on_tpu

_TPU_LANES = 128


@dataclasses.dataclass(frozen=True)
class Attention(Mixer):
    """Three operations, with no arithmetic between them. `TransformerConfig` explains the fields.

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

    def declare(self, stream: ResidualStream) -> Arrays:
        queries = Heads("heads", self.kv_heads, queries=self.heads // self.kv_heads)
        fused = dataclasses.replace(queries, with_kv=True)
        rows = (self.heads + 2 * self.kv_heads) * self.head_dim
        return {
            "attention_norm": stream.norm(),
            "qkv": stream.reader(rows, fused, self.qkv_bias),
            **stream.writer("out", self.heads * self.head_dim, queries, self.out_bias),
            **dict.fromkeys(
                ("query_norm", "key_norm") * self.head_norms, stream.norm(self.head_dim)
            ),
        }

    def init_cache(self, arrays: Arrays, batch: int, capacity: int, slots: int, dtype: str) -> Any:
        # Unless the cache fills whole tiles, a TPU keeps copying it from one layout to another.
        tile = _TPU_LANES if is_on_tpu(arrays) else 1
        sizes = (size + -size % tile for size in (capacity + slots, self.head_dim))
        shape = (batch, self._kv_heads(arrays), *sizes)
        return ops.KV(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def plan(self, layout: ops.Layout | ops.Mask, tip: Any) -> Any:
        return layout, self.rope and self.rope.angles(layout.positions, self.head_dim)

    def __call__(
        self, weights: Weights, hidden: Hidden, cache: Any, plan: Any
    ) -> tuple[Hidden, Any]:
        layout, angles = plan
        qkv = weights.dense("qkv", hidden, norm=weights.norm("attention_norm"))
        mixed, cache = ops.attention(
            qkv.reshape(*hidden.shape[:2], self._kv_heads(weights.arrays), -1, self.head_dim),
            cache,
            layout,
            native=weights.native,
            scale=self.scale,
            rotary=angles,
            query_norm=weights.norm("query_norm"),
            key_norm=weights.norm("key_norm"),
            window=self.window,
            soft_cap=self.soft_cap,
        )
        return weights.add("out", mixed, hidden), cache

    def _kv_heads(self, arrays: Arrays) -> int:
        """Counted from the matrices, since a mesh with more devices than heads copies them."""
        keys_and_values = arrays["qkv"]["weight"].shape[1] - arrays["out"]["weight"].shape[0]
        return keys_and_values // (2 * self.head_dim)
