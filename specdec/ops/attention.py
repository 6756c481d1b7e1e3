"""Tree attention over a cache, fused with per-head norms, rotary and the cache's update."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specdec.errors import SpecdecError, check_integer
from specdec.ops import native as kernels
from specdec.ops.attention_xla import xla_attention
from specdec.ops.cache import KV, Layout, Mask
from specdec.ops.norm import Norm, kernel_flags, kernel_operands


def attention(
    qkv: Float[Array, "B T Hkv G+2 D"],
    kv: KV | None,
    layout: Layout | Mask,
    *,
    native: bool,
    scale: float,
    rotary: tuple[Float[Array, "B T R/2"], Float[Array, "B T R/2"]] | None = None,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
) -> tuple[Float[Array, "B T Hkv*G*D"], Any]:
    """Writes the live tokens to the cache, and lets each attend to the prefix and its own path.

    Dead tokens write nothing and give zeros. Entries that no live token sees may hold anything.
    On XLA, the cache's last axis may be longer than a head. With a `Mask` there is no cache, and
    the result is differentiable.

    Args:
      qkv: For each key-value head, its `G` queries, then its key, then its value.
      scale: Multiplies the scores.
      rotary: Cosines and sines that rotate the halves of the first `R` features, after the norms.
      window: How many positions a token sees, its own included.
      soft_cap: Squashes the scores to `soft_cap * tanh(score / soft_cap)`.
    """
    if window is not None:
        check_integer("window", window, 1)
    arrays = (qkv, kv, layout, rotary, query_norm, key_norm)
    if kv is None:
        return xla_attention(*arrays, scale, window, soft_cap)
    depth = kv.keys.shape[3] if native else min(kv.keys.shape[3], qkv.shape[-1])
    rows_heads_depth = (*kv.keys.shape[:2], depth)
    if qkv.ndim != 5 or qkv.shape[3] < 3 or qkv.shape[::2] != rows_heads_depth:
        raise SpecdecError(
            f"qkv{list(qkv.shape)} does not fit a cache of shape {list(kv.keys.shape)}. It must be "
            "[batch, tokens, key-value heads, queries per head + 2, head size]."
        )
    if not native:
        return xla_attention(*arrays, scale, window, soft_cap)
    if kv.keys.dtype != jnp.float32 or kv.values.dtype != jnp.float32:
        raise SpecdecError("Native attention needs a float32 cache. Use one, or pass native=False.")
    return _native_attention(*arrays, scale, window, soft_cap, kernels.isa_index())


@functools.partial(jax.jit, static_argnames=("scale", "window", "soft_cap", "isa"))
def _native_attention(
    qkv: Array,
    kv: KV,
    layout: Layout,
    rotary: tuple[Array, Array] | None,
    query_norm: Norm | None,
    key_norm: Norm | None,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    isa: int,
) -> tuple[Array, KV]:
    rows, tokens, heads, parts, depth = qkv.shape
    shapes = [(rows, tokens, heads * (parts - 2) * depth), kv.keys.shape, kv.values.shape]
    indices = (layout.length, layout.start, layout.count, layout.parents)
    out, keys, values = kernels.call(
        "specdec_attention",
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        [
            qkv.astype(jnp.float32),
            kv.keys,
            kv.values,
            *(array.astype(jnp.int32) for array in indices),
            *kernel_operands(query_norm),
            *kernel_operands(key_norm),
            *(table.astype(jnp.float32) for table in rotary or ()),
        ],
        aliases={1: 1, 2: 2},
        isa=np.int32(isa),
        scale=np.float32(scale),
        window=np.int32(window or 0),
        soft_cap=np.float32(soft_cap or 0),
        rotated=np.int32(2 * rotary[0].shape[-1] if rotary else 0),
        query_norm=np.int32(kernel_flags(query_norm)),
        query_eps=np.float32(query_norm.eps if query_norm else 0),
        key_norm=np.int32(kernel_flags(key_norm)),
        key_eps=np.float32(key_norm.eps if key_norm else 0),
    )
    return out.astype(qkv.dtype), KV(keys, values)
