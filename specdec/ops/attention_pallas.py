"""Masked attention over the used part of a long KV cache, as one GPU kernel (flash decoding)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.ops.cache import KV
from specdec.ops.linear import precision_for
from specdec.ops.pages import PAGE
from specdec.ops.platforms import run_kernel

LOWEST = -1e30
_TILE_BYTES = 16_384  # Four tiles and the queries fit the shared memory of any card.
_SMALLEST_TILE = 16  # Of a tensor core's product.
_PROGRAMS, _MOST_PARTS = 256, 32  # Enough programs to occupy a large card.


def fits(kv: KV) -> bool:
    """Whether Triton can tile this cache."""
    capacity, depth = kv.capacity, kv.keys.shape[3]
    return depth.bit_count() == 1 and min(depth, _tile(kv)) >= _SMALLEST_TILE and capacity >= 64


def attend_in_parts(
    queries: Float[Array, "B T Hkv G D"],
    kv: KV,
    seen: Bool[Array, "B T C"],
    begin: Int[Array, " B"],
    end: Int[Array, " B"],
    scale: float,
    soft_cap: float | None,
) -> list[Float[Array, "parts B Hkv G T #D"]]:
    """The peak score, the mass and the weighted sum of values, for each part of `begin:end`.

    Each part has programs of its own, since a few queries alone would leave most of a GPU idle.
    If the cache is paged, `begin` is the start of a page.
    """
    from jax.experimental import pallas as pl

    batch, tokens, heads, group, depth = queries.shape
    capacity, tile, rows = kv.capacity, _tile(kv), group * tokens
    height = min(max(pl.next_power_of_2(rows), _SMALLEST_TILE), tile)
    bands = pl.cdiv(rows, height)
    parts = min(pl.cdiv(_PROGRAMS, batch * heads * bands), _MOST_PARTS, capacity // tile)
    settings: Any = {
        "precision": precision_for(kv.keys.dtype),
        "preferred_element_type": jnp.float32,
    }

    def kernel(queries: Any, keys: Any, values: Any, seen: Any, span: Any, *results: Any) -> None:
        band, part = pl.program_id(0), pl.program_id(1)
        begin, own = span[0], queries[...]
        token = lax.rem(band * height + jnp.arange(height), tokens)
        tiles = lax.div(jnp.maximum(span[1] - begin, 0) + tile - 1, tile)

        def read(step: Array, so_far: tuple[Array, ...]) -> tuple[Array, ...]:
            # The last tile steps back to fit, and masks what the one before it has read.
            first = begin + step * tile
            origin = jnp.minimum(first, capacity - tile)
            place = origin
            if kv.table is not None:
                place = span[2 + lax.div(origin, PAGE)] * PAGE + lax.rem(origin, PAGE)
            index, here = origin + jnp.arange(tile), pl.ds(place, tile)
            scores = lax.dot_general(own, keys[here, :], (((1,), (1,)), ((), ())), **settings)
            scores *= scale
            if soft_cap:
                scores = soft_cap * jnp.tanh(scores / soft_cap)
            is_seen = (seen[token[:, None], index[None, :]] != 0) & (index >= first)[None, :]
            scores = jnp.where(is_seen, scores, -jnp.inf)
            peak = jnp.maximum(so_far[0], scores.max(1))
            weights, share = jnp.exp(scores - peak[:, None]), jnp.exp(so_far[0] - peak)
            total = jnp.dot(weights.astype(own.dtype), values[here, :], **settings)
            return peak, share * so_far[1] + weights.sum(1), share[:, None] * so_far[2] + total

        zeros = jnp.zeros(height, jnp.float32)
        empty = zeros + LOWEST, zeros, jnp.zeros((height, depth), jnp.float32)
        steps = lax.div(tiles * part, parts), lax.div(tiles * (part + 1), parts)
        for result, found in zip(results, lax.fori_loop(*steps, read, empty), strict=True):
            result[...] = found

    def of_row(*shape: int) -> Any:
        return pl.BlockSpec((None, *shape), lambda _, __, h: (lax.div(h, heads), *[0] * len(shape)))

    def of_part(*shape: int) -> Any:
        return pl.BlockSpec(
            (None, None, height, *shape), lambda b, p, h: (p, h, b, *[0] * len(shape))
        )

    folded = queries.transpose(0, 2, 3, 1, 4).reshape(batch * heads, rows, depth)
    per_pool = batch // len(kv.keys) * heads
    cache = pl.BlockSpec(
        (None, kv.keys.shape[2], depth),
        lambda _, __, h: (lax.div(h, per_pool) * heads + lax.rem(h, heads), 0, 0),
    )
    # Each row's span is followed by its pages.
    spans = jnp.column_stack([begin, end, *([] if kv.table is None else [kv.table])])
    widths = (), (), (depth,)
    results = run_kernel(
        kernel,
        jnp.pad(folded, ((0, 0), (0, -rows % height), (0, 0))),
        lax.collapse(kv.keys, 0, 2),
        lax.collapse(kv.values, 0, 2),
        seen.astype(jnp.int8),
        spans.astype(jnp.int32),
        stages=2,
        name="tree_attention",
        grid=(bands, parts, batch * heads),
        in_specs=[
            pl.BlockSpec((None, height, depth), lambda band, _, head: (head, band, 0)),
            *(cache, cache, of_row(tokens, capacity), of_row(spans.shape[1])),
        ],
        out_specs=[of_part(*width) for width in widths],
        out_shape=[
            jax.ShapeDtypeStruct((parts, batch * heads, bands * height, *width), jnp.float32)
            for width in widths
        ],
    )
    return [x[:, :, :rows].reshape(parts, batch, heads, group, tokens, -1) for x in results]


def _tile(kv: KV) -> int:
    """Cache entries read at a time."""
    most = 64 if kv.table is None else PAGE
    return min(_TILE_BYTES // (kv.keys.shape[3] * kv.keys.dtype.itemsize), most)
