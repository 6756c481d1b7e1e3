"""Tree attention in plain XLA: for accelerators, for training, and as the CPU's fallback."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.ops import attention_pallas
from specdec.ops.attention_pallas import LOWEST
from specdec.ops.cache import KV, Layout, Mask
from specdec.ops.linear import precision_for
from specdec.ops.native import vary, varying_axes
from specdec.ops.norm import Norm, normalize
from specdec.ops.pages import PAGE, read_block
from specdec.ops.platforms import bounded_for, has_kernels, platform, tuning
from specdec.ops.position_bias import at_offsets
from specdec.ops.rows import pick

# Cache entries read at a time. A GPU launches a dozen kernels for each block.
BLOCK, _GPU_BLOCK = 256, 2048


class _Softmax(NamedTuple):
    """A softmax-weighted sum over the entries read so far, not yet divided."""

    peak: Float[Array, "B Hkv G T 1"]
    mass: Float[Array, "B Hkv G T 1"]
    total: Float[Array, "B Hkv G T D"]


@functools.partial(jax.jit, static_argnames=("scale", "window", "soft_cap", "kv_parts"))
def xla_attention(
    qkv: Array,
    kv: KV | None,
    layout: Layout | Mask,
    rotary: tuple[Array, Array] | None,
    norms: tuple[Norm | None, ...],
    sinks: Array | None,
    position_bias: Array | None,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    kv_parts: int,
) -> tuple[Array, KV | None]:
    """See `attention`."""
    dtype, depth = qkv.dtype if kv is None else kv.keys.dtype, qkv.shape[-1]
    padding = [(0, 0)] * 4 + [(0, 0 if kv is None else kv.keys.shape[-1] - depth)]
    group, (query_norm, key_norm, value_norm) = qkv.shape[3] - kv_parts, norms
    queries = jnp.pad(_prepare(qkv[:, :, :, :group], query_norm, rotary).astype(dtype), padding)
    if kv is not None and kv.is_ring:
        assert isinstance(layout, Layout) and window is not None
        # Tokens that would overwrite the window count as dead.
        room = kv.keys.shape[2] - jnp.minimum(layout.length, window - 1) - layout.start
        layout = dataclasses.replace(layout, count=jnp.minimum(layout.count, room))
    if kv_parts:
        keys = _prepare(qkv[:, :, :, group : group + 1], key_norm, rotary)
        values = _prepare(qkv[:, :, :, -1:], value_norm, None)
        own = (jnp.pad(x.astype(dtype), padding)[:, :, :, 0].swapaxes(1, 2) for x in (keys, values))
        kv = _write(kv, layout, *own)
    assert kv is not None
    einsum = functools.partial(
        jnp.einsum, precision=precision_for(dtype), preferred_element_type=jnp.float32
    )

    def attend(keys: Array, values: Array, seen: Bool[Array, "B T C"], at: Array) -> _Softmax:
        scores = einsum("bthgd,bhcd->bhgtc", queries, keys) * scale
        if position_bias is not None:
            offsets = at[:, None] - layout.positions[:, :, None]
            scores += jnp.moveaxis(at_offsets(position_bias, offsets), 2, 0)
        if soft_cap:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        scores = jnp.where(seen[:, None, None], scores, -jnp.inf)
        peak = lax.stop_gradient(scores).max(axis=-1, keepdims=True, initial=LOWEST)
        weights = jnp.exp(scores - peak)
        total = einsum("bhgtc,bhcd->bhgtd", weights.astype(dtype), values)
        return _Softmax(peak, weights.sum(axis=-1, keepdims=True), total)

    def attend_fused(seen: Bool[Array, "B T C"], begin: Array, end: Array) -> _Softmax:
        peaks, masses, totals = attention_pallas.attend_in_parts(
            queries, kv, seen, begin, end, scale, soft_cap
        )
        shares = jnp.exp(peaks - peaks.max(0))
        return _Softmax(peaks.max(0), (shares * masses).sum(0), (shares * totals).sum(0))

    if isinstance(layout, Mask):
        ends = layout.positions if layout.window_ends is None else layout.window_ends
        distances = ends[:, :, None] - layout.positions[:, None, :]
        result = attend(
            kv.keys,
            kv.values,
            layout.mask & (window is None or distances < window),
            layout.positions,
        )
    else:
        axes = varying_axes((qkv, kv, layout))
        fuses = position_bias is None and has_kernels(qkv, kv) and attention_pallas.fits(kv)
        result = _over_cache(attend, attend_fused if fuses else None, kv, layout, window, axes)
    if sinks is not None:
        scores = sinks.astype(jnp.float32)[:, :, None, None]
        peak = lax.stop_gradient(scores)
        result = _merge(result, _Softmax(peak, jnp.exp(scores - peak), jnp.zeros_like(scores)))
    out = result.total[..., :depth] / jnp.where(result.mass == 0, 1, result.mass)
    return lax.collapse(out.transpose(0, 3, 1, 2, 4), 2).astype(qkv.dtype), kv


def _write(kv: KV | None, layout: Layout | Mask, keys: Array, values: Array) -> KV:
    if kv is None or isinstance(layout, Mask):
        return KV(keys, values)
    if platform() == "gpu":
        # Masking the values would copy the cache, and a weight of 0 does not hide NaN. So the key
        # carries the NaN instead, to just those tokens that see it.
        is_finite = jnp.isfinite(values)
        keys, values = jnp.where(is_finite, keys, jnp.nan), jnp.where(is_finite, values, 0)
    return kv.written(layout.length + layout.start, layout.count, keys, values)


def _over_cache(
    attend: Callable[..., _Softmax],
    attend_fused: Callable[..., _Softmax] | None,
    kv: KV,
    layout: Layout,
    window: int | None,
    axes: Any,
) -> _Softmax:
    """Reads a short cache whole, and of a long one only the span in which entries are seen."""
    tokens, capacity, on_gpu = layout.positions.shape[1], kv.capacity, platform() == "gpu"
    lineage = None if layout.is_chain and on_gpu else lineage_of(layout.parents)
    oldest = jnp.maximum(layout.length - window + 1, 0) if window else jnp.zeros_like(layout.length)

    def entries_at(index: Int[Array, " C"]) -> Int[Array, "#B C"]:
        if not kv.is_ring:
            return index[None]
        # Each row's ring holds `capacity` successive entries, from the oldest in its window on.
        return oldest[:, None] + (index - oldest[:, None]) % capacity

    def read(begin: Array | int, size: int) -> _Softmax:
        # The last block steps back to fit, and masks what the one before it has read.
        origin = jnp.minimum(begin, capacity - size)
        index = origin + jnp.arange(size)
        entries = entries_at(index)
        seen = _visible(entries, layout, lineage, window) & (index >= begin)
        blocks = [read_block(x, kv.table, origin, size) for x in (kv.keys, kv.values)]
        if not on_gpu:
            blocks = [jnp.where(seen.any(axis=1)[:, None, :, None], x, 0) for x in blocks]
        depth = slot = entries - layout.length[:, None]
        if lineage is not None:
            depth = jnp.where(slot < 0, slot, pick(lineage.sum(-1) - 1, slot))
        return attend(*blocks, seen, layout.length[:, None] + depth)

    # XLA gathers a row's pages into a copy, so it moves each entry three times. The kernel, once.
    moved = capacity * (3 if attend_fused and kv.table is not None else 1)
    if moved <= (tuning().fused_attention_from - 1 if on_gpu else 2 * max(tokens, BLOCK)):
        return read(0, capacity)
    live = layout.count > 0
    end = jnp.where(live, layout.length + layout.start + layout.count, 0)
    begin = jnp.where(live, oldest, capacity)
    if kv.is_ring:
        begin, end = jnp.where(end > capacity, 0, begin), jnp.minimum(end, capacity)
    if kv.table is not None:
        begin -= begin % PAGE
    if attend_fused:
        seen = _visible(entries_at(jnp.arange(capacity)), layout, lineage, window)
        return attend_fused(seen, begin, end)
    begin, end, size = begin.min(), end.max(), min(_GPU_BLOCK if on_gpu else BLOCK, capacity)
    empty = (
        vary(jnp.full(part.shape, value, jnp.float32), axes)
        for part, value in zip(jax.eval_shape(lambda: read(0, size)), (LOWEST, 0, 0), strict=True)
    )
    return bounded_for(
        -(-capacity // size),
        (end - begin + size - 1) // size,
        lambda i, so_far: _merge(so_far, read(begin + i * size, size)),
        _Softmax(*empty),
    )


def _merge(a: _Softmax, b: _Softmax) -> _Softmax:
    peak = jnp.maximum(a.peak, b.peak)
    share_a, share_b = jnp.exp(a.peak - peak), jnp.exp(b.peak - peak)
    return _Softmax(
        peak, share_a * a.mass + share_b * b.mass, share_a * a.total + share_b * b.total
    )


def _prepare(
    heads: Float[Array, "B T Hkv G D"], norm: Norm | None, rotary: tuple[Array, Array] | None
) -> Float[Array, "B T Hkv G D"]:
    heads = heads.astype(jnp.float32)
    if norm is not None:
        heads = normalize(heads, norm)
    if rotary is None:
        return heads
    cos, sin = (table[:, :, None, None] for table in rotary)
    low, high, rest = jnp.split(heads, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


def lineage_of(parents: Int[Array, "B S"]) -> Bool[Array, "B S S"]:
    """Whether the second slot is the first or one of its ancestors, by repeated squaring."""
    slots = parents.shape[1]
    lineage = jnp.eye(slots, dtype=bool) | (parents[:, :, None] == jnp.arange(slots))
    for _ in range((slots - 1).bit_length()):
        lineage = _follow(lineage, lineage)
    return lineage


def _follow(first: Bool[Array, "B I J"], second: Bool[Array, "B J K"]) -> Bool[Array, "B I K"]:
    """Composes two relations. Accelerators multiply much faster than they gather."""
    return first.astype(jnp.float32) @ second.astype(jnp.float32) > 0


def _visible(
    entries: Int[Array, "#B C"],
    layout: Layout,
    lineage: Bool[Array, "B S S"] | None,
    window: int | None,
) -> Bool[Array, "B T C"]:
    """Which of the cache's `entries` each token sees. A chain needs no `lineage`."""
    steps = jnp.arange(layout.positions.shape[1])
    last = layout.start[:, None] + (steps if layout.is_causal else layout.count[:, None] - 1)
    depth = slot = entries - layout.length[:, None]
    if lineage is None:
        seen = slot[:, None] <= last[:, :, None]
    else:
        lies_at = jnp.arange(lineage.shape[1])[:, None] == slot[:, None]
        seen = (slot < 0)[:, None] | _follow(pick(lineage, last), lies_at)
        depth = jnp.where(slot < 0, slot, (lies_at * (lineage.sum(-1) - 1)[..., None]).sum(1))
    if window is not None:
        own = (layout.positions - layout.length[:, None]) * (not layout.shares_window)
        seen &= own[:, :, None] - depth[:, None] < window
    return seen & (steps < layout.count[:, None])[:, :, None]
