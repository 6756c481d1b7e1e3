"""Tree attention over a cache, fused with per-head norms, rotary and the cache's update."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specdec.errors import SpecdecError, check_integer
from specdec.ops import native as kernels
from specdec.ops.attention_xla import xla_attention
from specdec.ops.cache import KV, NATIVE_CACHES, Layout, Mask, table_operand
from specdec.ops.norm import Norm, kernel_flags, kernel_operands


def attention(
    qkv: Float[Array, "B T Hkv G+kv_parts D"],
    kv: KV | None,
    layout: Layout | Mask,
    *,
    native: bool,
    scale: float,
    rotary: tuple[Float[Array, "B T R/2"], Float[Array, "B T R/2"]] | None = None,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    value_norm: Norm | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Float[Array, "Hkv G"] | None = None,
    kv_parts: int = 2,
    position_bias: Float[Array, "Hkv G 2*R+1"] | None = None,
    is_split: bool = False,
) -> tuple[Float[Array, "B T Hkv*G*D"], Any]:
    """Writes the live tokens to the cache, and lets each attend to the prefix and its own path.

    Dead tokens write nothing and give zeros. Entries that no live token sees may hold anything,
    but on an accelerator their values must be finite, as all that it writes are.
    On XLA, the cache's last axis may be longer than a head. With a `Mask` the result is
    differentiable, and the cache that comes back holds just these tokens.

    Args:
      qkv: For each key-value head, its `G` queries, then its key, then its value.
      scale: Multiplies the scores.
      rotary: Cosines and sines that rotate the halves of the first `R` features, after the norms.
      window: How many positions a token sees, its own included.
      soft_cap: Squashes the scores to `soft_cap * tanh(score / soft_cap)`.
      sinks: For each query head, a score that joins the softmax but has no value.
      kv_parts: How many parts follow the queries in `qkv`. With 1, that part makes both the key and
        the value. With 0, nothing is written: another layer has put these tokens into `kv`.
      position_bias: Is added to the scores, by the key's position minus the query's, from `-R` to
        `R`. Larger offsets take the entry at that end.
      is_split: Whether the heads are split over a mesh's `model` axis.
    """
    if window is not None:
        check_integer("window", window, 1)
    check_integer("kv_parts", kv_parts, 0, 2)
    arrays = (qkv, kv, layout, rotary, (query_norm, key_norm, value_norm), sinks, position_bias)
    options = (scale, window, soft_cap, kv_parts)
    if kv is None and not (kv_parts and isinstance(layout, Mask)):
        raise SpecdecError("Attention needs a KV cache, unless it has a Mask and its own keys.")
    if kv is None or isinstance(layout, Mask):
        return xla_attention(*arrays, *options)
    if kv.is_ring and window is None:
        raise SpecdecError("A KV cache that is a ring needs a window.")
    depth = kv.keys.shape[3] if native else min(kv.keys.shape[3], qkv.shape[-1])
    rows_heads_depth = len(kv.keys if kv.table is None else kv.table), kv.keys.shape[1], depth
    if qkv.ndim != 5 or qkv.shape[3] <= kv_parts or qkv.shape[::2] != rows_heads_depth:
        raise SpecdecError(
            f"qkv{list(qkv.shape)} does not fit a cache of shape {list(kv.keys.shape)}. It must be "
            f"[batch, tokens, key-value heads, queries per head + {kv_parts}, head size]."
        )
    if not native:
        return xla_attention(*arrays, *options, is_split)
    if kv.keys.dtype.name not in NATIVE_CACHES or kv.values.dtype != kv.keys.dtype:
        raise SpecdecError(
            "Native attention needs a float16 or float32 cache. Use one, or pass native=False."
        )
    return _native_attention(*arrays, *options, kernels.isa_index())


@functools.partial(jax.jit, static_argnames=("scale", "window", "soft_cap", "kv_parts", "isa"))
def _native_attention(
    qkv: Array,
    kv: KV,
    layout: Layout,
    rotary: tuple[Array, Array] | None,
    norms: tuple[Norm | None, ...],
    sinks: Array | None,
    position_bias: Array | None,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    kv_parts: int,
    isa: int,
) -> tuple[Array, KV]:
    rows, tokens, heads, parts, depth = qkv.shape
    # A call that only reads must not alias the cache, or XLA would copy it for its other users.
    aliases = {1: 1, 2: 2} if kv_parts else {}
    results = [jax.ShapeDtypeStruct((rows, tokens, heads * (parts - kv_parts) * depth), "float32")]
    results += [jax.ShapeDtypeStruct(kv.keys.shape, kv.keys.dtype)] * len(aliases)
    settings: dict[str, Any] = {}
    for name, norm in zip(("query", "key", "value"), norms, strict=True):
        settings[f"{name}_norm"] = np.int32(kernel_flags(norm))
        settings[f"{name}_eps"] = np.float32(norm.eps if norm else 0)
    indices = (layout.length, layout.start, layout.count, layout.parents, table_operand([kv], rows))
    out, *written = kernels.call(
        "specdec_attention",
        results,
        [
            qkv.astype(jnp.float32),
            kv.keys,
            kv.values,
            *(array.astype(jnp.int32) for array in indices),
            *(array for norm in norms for array in kernel_operands(norm)),
            *(x.astype(jnp.float32) for x in jax.tree.leaves((sinks, position_bias, rotary))),
        ],
        aliases=aliases,
        isa=np.int32(isa),
        scale=np.float32(scale),
        window=np.int32(window or 0),
        soft_cap=np.float32(soft_cap or 0),
        rotated=np.int32(2 * rotary[0].shape[-1] if rotary else 0),
        kv_parts=np.int32(kv_parts),
        is_ring=kv.is_ring,
        is_causal=layout.is_causal,
        shares_window=layout.shares_window,
        has_sinks=sinks is not None,
        reach=np.int32(0 if position_bias is None else position_bias.shape[-1] // 2),
        **settings,
    )
    kv = dataclasses.replace(kv, keys=written[0], values=written[1]) if written else kv
    return out.astype(qkv.dtype), kv
