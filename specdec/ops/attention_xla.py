"""Tree attention in plain XLA: for accelerators, for training, and as the CPU's fallback.

On a GPU it reads a short cache at once, under a mask, and a long one in a counted loop of blocks.
A weight of zero does not hide a NaN, and masking the values would copy the cache. So on an
accelerator a value that is not finite is stored as 0, and its key as NaN: only the tokens that see
it get NaN.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.ops import attention_pallas, visibility
from specdec.ops.attention_pallas import LOWEST
from specdec.ops.cache import KV, Layout, Mask
from specdec.ops.native import vary, varying_axes
from specdec.ops.norm import Norm, normalize, ordered_sum, rounded, sum_in_order
from specdec.ops.pages import PAGE, read_block, read_entries
from specdec.ops.platforms import (
    DATA,
    MODEL,
    bounded_for,
    kernel_backend,
    platform,
    precision_for,
    tuning,
    wide_axes,
)

# Cache entries read at a time. A GPU launches a dozen kernels for each block.
BLOCK, _GPU_BLOCK = 256, 2048
_GPU_WHOLE, _GPU_UNROLLED = 4608, 5  # The entries that it reads at once, and blocks without a loop.
_NEAR, _WIDEST_DRAFT = 16, 64
"""A tree's path lies in other slots than plain decoding gives it, which would reorder its sums. So
in a pass of up to so many tokens, each adds its last `_NEAR` positions apart, in the text's order.
"""


class _Softmax(NamedTuple):
    """A softmax-weighted sum over the entries read so far, not yet divided."""

    peak: Float[Array, "B Hkv G T 1"]
    mass: Float[Array, "B Hkv G T 1"]
    total: Float[Array, "B Hkv G T D"]


class _Attend(NamedTuple):
    queries: Float[Array, "B T Hkv G D"]
    positions: Int[Array, "B T"]
    bias: Array | None
    scale: float
    soft_cap: float | None
    is_steady: bool = False

    def block(self, keys: Array, values: Array, seen: Bool[Array, "B T C"], at: Array) -> _Softmax:
        """Over `[B, Hkv, C, D]` entries at the positions `at`."""
        queries = self.queries
        dtype, group = queries.dtype, queries.shape[3]
        einsum = functools.partial(
            jnp.einsum, precision=precision_for(dtype), preferred_element_type=jnp.float32
        )
        if self.is_steady and group == 1:  # The product of a single row has another order.
            queries = jnp.pad(queries, [(0, 0)] * 3 + [(0, 1), (0, 0)])
        peak, weights = self._weights(einsum("bthgd,bhcd->bhgtc", queries, keys), seen, at[:, None])
        total = einsum("bhgtc,bhcd->bhgtd", weights.astype(dtype), values)
        mass = ordered_sum(weights) if self.is_steady else weights.sum(axis=-1)
        return _Softmax(*(x[:, :, :group] for x in (peak, mass[..., None], total)))

    def own(self, keys: Array, values: Array, seen: Bool[Array, "B T C"], at: Array) -> _Softmax:
        """The same for each token's own entries, `[B, Hkv, T, C, D]`."""
        queries = self.queries.transpose(0, 2, 3, 1, 4).astype(jnp.float32)[..., None, :]
        peak, weights = self._weights(ordered_sum(queries * keys[:, :, None]), seen, at)
        terms = rounded(weights[..., None] * values[:, :, None])
        return _Softmax(peak, ordered_sum(weights)[..., None], sum_in_order(terms, 4))

    def _weights(self, products: Array, seen: Array, at: Array) -> tuple[Array, Array]:
        scores = products * self.scale
        if self.bias is not None:
            scores += jnp.moveaxis(at_offsets(self.bias, at - self.positions[:, :, None]), 2, 0)
        if self.soft_cap:
            scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
        scores = jnp.where(seen[:, None, None], scores, -jnp.inf)
        peak = lax.stop_gradient(scores).max(axis=-1, keepdims=True, initial=LOWEST)
        return peak, jnp.exp(scores - peak)


@functools.partial(jax.jit, static_argnames=("scale", "window", "soft_cap", "kv_parts", "is_split"))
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
    is_split: bool = False,
) -> tuple[Array, KV | None]:
    """See `attention`."""
    dtype, depth = qkv.dtype if kv is None else kv.keys.dtype, qkv.shape[-1]
    padding = [(0, 0)] * 4 + [(0, 0 if kv is None else kv.keys.shape[-1] - depth)]
    group, (query_norm, key_norm, value_norm) = qkv.shape[3] - kv_parts, norms
    queries = jnp.pad(_narrow(_prepare(qkv[:, :, :, :group], query_norm, rotary), dtype), padding)
    if kv is not None and kv.is_ring:
        assert isinstance(layout, Layout) and window is not None
        # Tokens that would overwrite the window count as dead.
        room = kv.keys.shape[2] - jnp.minimum(layout.length, window - 1) - layout.start
        layout = dataclasses.replace(layout, count=jnp.minimum(layout.count, room))
    if kv_parts:
        keys = _prepare(qkv[:, :, :, group : group + 1], key_norm, rotary)
        values = _prepare(qkv[:, :, :, -1:], value_norm, None)
        own = (jnp.pad(_narrow(x, dtype), padding)[:, :, :, 0] for x in (keys, values))
        kv = _write(kv, layout, *(x.swapaxes(1, 2) for x in own))
    assert kv is not None
    attend = _Attend(queries, layout.positions, position_bias, scale, soft_cap)
    if isinstance(layout, Mask):
        ends = layout.positions if layout.window_ends is None else layout.window_ends
        distances = ends[:, :, None] - layout.positions[:, None, :]
        seen = layout.mask & (window is None or distances < window)
        result = attend.block(kv.keys, kv.values, seen, layout.positions)
    else:
        backend = kernel_backend() if tuning().attention_kernel and position_bias is None else None
        if backend and attention_pallas.fits(kv, backend):
            result = _by_kernel(attend, kv, layout, window, backend, is_split)
        else:
            result = _by_blocks(attend, kv, layout, window)
    if sinks is not None:
        scores = sinks.astype(jnp.float32)[:, :, None, None]
        peak = lax.stop_gradient(scores)
        result = _merge(result, _Softmax(peak, jnp.exp(scores - peak), jnp.zeros_like(scores)))
    out = result.total[..., :depth] / jnp.where(result.mass == 0, 1, result.mass)
    return lax.collapse(out.transpose(0, 3, 1, 2, 4), 2).astype(qkv.dtype), kv


def at_offsets(table: Float[Array, "*heads 2*R+1"], offsets: Int[Array, "..."]) -> Array:
    """A position bias, from a table for offsets `-R` to `R`. Larger ones take its end."""
    return jnp.take(table, offsets + table.shape[-1] // 2, axis=-1, mode="clip")


def _write(kv: KV | None, layout: Layout | Mask, keys: Array, values: Array) -> KV:
    if kv is None or isinstance(layout, Mask):
        return KV(keys, values)
    if platform() != "cpu":
        # Masking the values would copy the cache, and a weight of 0 does not hide NaN. So the key
        # carries the NaN instead, to just those tokens that see it.
        is_finite = jnp.isfinite(values)
        keys, values = jnp.where(is_finite, keys, jnp.nan), jnp.where(is_finite, values, 0)
    return kv.written(layout.length + layout.start, layout.count, keys, values)


def _near(kv: KV, layout: Layout) -> int:
    is_draft = layout.is_causal and layout.positions.shape[1] <= _WIDEST_DRAFT
    return _NEAR * (is_draft and kv.keys.dtype.itemsize == 2 and tuning().steady_sums)


def _oldest(layout: Layout, window: int | None) -> Int[Array, " B"]:
    return jnp.maximum(layout.length - window + 1, 0) if window else jnp.zeros_like(layout.length)


def _by_kernel(
    attend: _Attend, kv: KV, layout: Layout, window: int | None, backend: str, is_split: bool
) -> _Softmax:
    # A TPU has one program for each head, which the near entries would keep busy for too long.
    near, slots = _near(kv, layout) * (backend != "tpu"), layout.parents.shape[1]

    def on_device(queries: Array, kv: KV, layout: Layout) -> _Softmax:
        lineage = None if layout.is_chain else visibility.lineage_of(layout.parents)
        begin, recent = _oldest(layout, window), jnp.maximum(layout.length - near, 0)
        end = jnp.where(layout.count > 0, layout.length + layout.start + layout.count, 0)
        peaks, masses, totals = attention_pallas.attend_in_parts(
            queries,
            kv,
            lambda entries: visibility.kinds(entries, layout, lineage, window, near),
            (begin, begin if window else recent, jnp.maximum(recent, begin), end),
            masked=min((window or near) + slots, kv.capacity),
            near=near,
            scale=attend.scale,
            soft_cap=attend.soft_cap,
            backend=backend,
        )
        is_live = jnp.arange(queries.shape[1]) < layout.count[:, None]
        peak = functools.reduce(jnp.maximum, jnp.unstack(peaks, axis=4))
        shares = jnp.exp(peaks - peak[:, :, :, :, None])
        sums = (sum_in_order(rounded(shares * x), 4) for x in (masses, totals))
        return _Softmax(peak, *(jnp.where(is_live[:, None, None, :, None], x, 0) for x in sums))

    if not (axes := wide_axes(attend.queries, kv)):
        return on_device(attend.queries, kv, layout)
    rows = DATA if len(kv.keys) % axes.get(DATA, len(kv.keys) + 1) == 0 else None
    heads = MODEL if is_split and kv.keys.shape[1] % axes.get(MODEL, 1) == 0 else None
    pools: Any = {"keys": jax.P(rows, heads), "values": jax.P(rows, heads)}
    pools["table"] = None if kv.table is None else jax.P(rows)
    return jax.shard_map(
        on_device,
        mesh=next(m for x in (attend.queries, kv.keys) if (m := jax.typeof(x).sharding.mesh).size),
        in_specs=(jax.P(rows, None, heads), dataclasses.replace(kv, **pools), jax.P(rows)),
        out_specs=jax.P(rows, heads),
        check_vma=False,
    )(attend.queries, kv, layout)


def _by_blocks(attend: _Attend, kv: KV, layout: Layout, window: int | None) -> _Softmax:
    """Reads a short cache whole, and of a long one only the span in which entries are seen."""
    tokens, capacity, on_gpu = layout.positions.shape[1], kv.capacity, platform() == "gpu"
    lineage = None if layout.is_chain and on_gpu else visibility.lineage_of(layout.parents)
    # On a GPU, the near entries would add a quarter to a layer's kernels.
    near, oldest = _near(kv, layout) * (platform() == "cpu"), _oldest(layout, window)
    attend = attend._replace(is_steady=bool(near))

    def read(begin: Array | int, size: int) -> _Softmax:
        # The last block steps back to fit, and masks what the one before it has read.
        origin = jnp.minimum(begin, capacity - size)
        index = origin + jnp.arange(size)
        entries = index[None]
        if kv.is_ring:  # It holds `capacity` successive entries, from the oldest in the window on.
            entries = oldest[:, None] + (index - oldest[:, None]) % capacity
        kinds = visibility.kinds(entries, layout, lineage, window, near)
        seen = (kinds == visibility.FAR) & (index >= begin)
        blocks = [read_block(x, kv.table, origin, size) for x in (kv.keys, kv.values)]
        if not on_gpu:
            blocks = [jnp.where(seen.any(axis=1)[:, None, :, None], x, 0) for x in blocks]
        at = layout.length[:, None] + visibility.depths(entries, layout, lineage)
        return attend.block(blocks[0], blocks[1], seen, at)

    if capacity <= (_GPU_WHOLE if on_gpu else 2 * max(tokens, BLOCK)):
        far = read(0, capacity)
    else:
        live, size = layout.count > 0, _GPU_BLOCK if on_gpu else BLOCK
        end = jnp.where(live, layout.length + layout.start + layout.count, 0)
        begin, most = jnp.where(live, oldest, capacity), -(-capacity // size)
        if kv.is_ring:
            begin, end = jnp.where(end > capacity, 0, begin), jnp.minimum(end, capacity)
        begin -= begin % (size if near or on_gpu else 1 if kv.table is None else PAGE)
        begin, shapes = begin.min(), jax.eval_shape(lambda: read(0, size))
        empty = (
            vary(jnp.full(part.shape, value, jnp.float32), varying_axes((attend, kv, layout)))
            for part, value in zip(shapes, (LOWEST, 0, 0), strict=True)
        )
        far = bounded_for(
            most,
            (end.max() - begin + size - 1) // size,
            lambda i, so_far: _merge(so_far, read(begin + i * size, size)),
            _Softmax(*empty),
            unroll=most if most <= _GPU_UNROLLED else 1,
        )
    return _merge(far, _over_near(attend, kv, layout, lineage, window, near)) if near else far


def _over_near(
    attend: _Attend, kv: KV, layout: Layout, lineage: Array | None, window: int | None, near: int
) -> _Softmax:
    """Each token gathers the entries of its own last positions."""
    entries = layout.length[:, None] + jnp.arange(-near, layout.parents.shape[1])
    kinds = visibility.kinds(entries, layout, lineage, window, near) * (entries >= 0)[:, None]
    is_at = kinds[:, :, None] == 2 + jnp.arange(near)[:, None]
    seen, index = is_at.any(-1), lax.collapse((is_at * entries[:, None, None]).sum(-1), 1)

    def gathered(pools: Array) -> Array:
        found = read_entries(pools, kv.table, index % kv.capacity)
        found = found.reshape(*found.shape[:2], *seen.shape[1:], -1)
        return jnp.where(seen[:, None, :, :, None], found, 0)

    at = layout.positions[:, :, None] - jnp.arange(near)
    return attend.own(gathered(kv.keys), gathered(kv.values), seen, at)


def _merge(a: _Softmax, b: _Softmax) -> _Softmax:
    peak = jnp.maximum(a.peak, b.peak)
    share_a, share_b = jnp.exp(a.peak - peak), jnp.exp(b.peak - peak)
    return _Softmax(
        peak, share_a * a.mass + share_b * b.mass, share_a * a.total + share_b * b.total
    )


def _narrow(x: Array, dtype: Any) -> Array:
    most = float(jnp.finfo(dtype).max)
    return (jnp.clip(x, -most, most) if dtype == jnp.float16 else x).astype(dtype)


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
