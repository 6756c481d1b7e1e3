"""Attention whose output passes a sigmoid gate (Qiu et al., arXiv 2505.06708)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specdec.models.attention import Attention
from specdec.models.axes import Heads
from specdec.models.layers import Arrays, Weights
from specdec.models.parameters import ResidualStream


@dataclasses.dataclass(frozen=True)
class GatedAttention(Attention):
    """In the rows of `qkv`, each query is followed by the gate of its head's output."""

    def declare(self, stream: ResidualStream) -> Arrays:
        group = self.heads // self.kv_heads
        fused = Heads("heads", self.kv_heads, queries=group, kv_parts=self.kv_parts, query_parts=2)
        rows = (2 * self.heads + self.kv_parts * self.kv_heads) * self.head_dim
        return super().declare(stream) | {
            self.projection: stream.reader(rows, fused, self.qkv_bias)
        }

    def attend(self, weights: Weights, qkv: Array, cache: Any, plan: Any) -> tuple[Array, Any]:
        pairs, kv = jnp.split(qkv, [qkv.shape[3] - self.kv_parts], 3)
        queries, gates = jnp.unstack(pairs.reshape(*qkv.shape[:3], -1, 2, self.head_dim), axis=4)
        mixed, cache = super().attend(weights, jnp.concatenate([queries, kv], 3), cache, plan)
        return mixed * jax.nn.sigmoid(gates.reshape(mixed.shape).astype(jnp.float32)), cache

    def _kv_heads(self, arrays: Arrays) -> int:
        rows = arrays[self.projection]["weight"].shape[1] - 2 * arrays["out"]["weight"].shape[0]
        return rows // (self.kv_parts * self.head_dim)
