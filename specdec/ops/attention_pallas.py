"""Tree attention as one kernel, which reads only the pages in use (flash decoding)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.ops import pallas
from specdec.ops.cache import KV
from specdec.ops.pages import PAGE
from specdec.ops.pallas import Block, Fold, Steps, Total, spread
from specdec.ops.visibility import FAR

LOWEST = -1e30

_NEAR_PARTS = 4
_PROGRAMS, _MOST_PARTS = 256, 16  # Enough programs to occupy a large card.
_TILE_BYTES = 16_384  # Four tiles and the queries fit the shared memory of any card.
_TPU_PAGES, _TPU_TABLE = 16, 1 << 17  # Pages in a step, and those that scalar memory can list.


def fits(kv: KV, backend: str) -> bool:
    depth, size = kv.keys.shape[3], kv.keys.dtype.itemsize
    if backend == "tpu":
        suits = depth % 128 == 0 and (kv.table is None or kv.table.size <= _TPU_TABLE)
    elif backend == "mosaic":
        suits = depth % 32 == 0 and depth <= 256 and size == 2
    else:
        suits = depth.bit_count() == 1 and 16 <= depth <= _TILE_BYTES // size // 16
    return suits and kv.keys.shape[2] % PAGE == 0


def attend_in_parts(
    queries: Float[Array, "B T Hkv G D"],
    kv: KV,
    kinds_of: Callable[[Int[Array, "B C"]], Int[Array, "B T C"]],
    span: tuple[Array, Array, Array, Array],
    *,
    masked: int,
    near: int,
    scale: float,
    soft_cap: float | None,
    backend: str,
) -> list[Float[Array, "B Hkv G T parts #D"]]:
    """The peak score, the mass and the weighted sum of values, for each part of the cache.

    A few queries alone would leave most of a GPU idle, so the far entries' tiles are dealt out to
    several programs. Further ones add the near entries one by one, in the order of the text. So
    neither a pass's width nor a token's slot changes the order of that token's sums.

    Args:
        queries: In the cache's type.
        kv: The cache.
        kinds_of: What these entries are to each token.
        span: For each row, the first entry to read, the first that some token may not see as
            `FAR`, the first that may be near, and the end.
        masked: A bound on the distance from the second of those to the end.
        near: How many positions count as near.
        scale: Multiplies the scores.
        soft_cap: See `attention`.
        backend: What `kernel_backend` gave.
    """
    batch, tokens, heads, group, depth = queries.shape
    rows, fitting = group * tokens, _TILE_BYTES // (depth * kv.keys.dtype.itemsize)
    if backend == "tpu":
        height, size, pieces, parts = min(rows + -rows % 32, 256), PAGE, _TPU_PAGES, 1
    else:
        height, size, pieces = (
            64 if backend == "mosaic" else min(fitting, 64),
            min(fitting, PAGE),
            1,
        )
        parts = min(-(-_PROGRAMS // (batch * heads)), _MOST_PARTS)
    tile, bands, each = size * pieces, -(-rows // height), near // _NEAR_PARTS
    begin, plain, recent, end = span
    # The mask's first tile serves for all those that every token sees whole.
    entries = (plain // tile * tile)[:, None] + jnp.arange((-(-masked // tile) + 1) * tile)
    kinds = jnp.tile(kinds_of(entries).astype(jnp.int8), (1, group, 1))
    kinds = jnp.pad(kinds, ((0, 0), (0, 0), (tile, 0)), constant_values=FAR)
    bounds = [begin // tile, plain // tile, recent // tile, -(-end // tile)]
    bounds += [begin // size, jnp.maximum(end - 1, 0) // size]

    def plan(ids: Any, step: Any, tables: Any) -> tuple[Any, ...]:
        """A program's number of steps, and the tile and the kind that one step adds."""
        (row, _, _, part), spans = ids, tables[0]
        first, nearest, last = spans[row, 0], spans[row, 2], spans[row, 3]
        first += lax.rem(part + parts - lax.rem(first, parts), parts)
        turns = lax.div(jnp.maximum(last - first, 0) + parts - 1, parts)
        far: Any = turns, first + step * parts, FAR
        if not near:
            return far
        count = jnp.maximum(last - nearest, 0)
        turn, place = (f(step, jnp.maximum(count, 1)) for f in (lax.div, lax.rem))
        close: Any = count * each, nearest + place, 2 + (part - parts) * each + turn
        return tuple(jnp.where(part < parts, a, b) for a, b in zip(far, close, strict=True))

    def cache_index(piece: int, ids: Any, step: Any, tables: Any) -> tuple[Any, ...]:
        (row, head, _, _), (spans, *table) = ids, tables
        number = plan(ids, step, tables)[1] * pieces + piece
        number = jnp.minimum(jnp.maximum(number, spans[row, 4]), spans[row, 5])
        number, per_page = lax.rem(number, kv.capacity // size), PAGE // size  # A ring wraps.
        if table:
            number = table[0][row, lax.div(number, per_page)] * per_page + lax.rem(number, per_page)
        return lax.div(row, batch // len(kv.keys)), head, number, 0

    def mask_index(ids: Any, step: Any, tables: Any) -> tuple[Any, ...]:
        number = plan(ids, step, tables)[1] - tables[0][ids[0], 1] + 1
        return ids[0], ids[2], jnp.minimum(jnp.maximum(number, 0), kinds.shape[2] // tile - 1)

    def add(do: Steps, ids: Any, step: Any, tables: Any, blocks: Any, so_far: Any) -> Any:
        (own, mask), keys, values = blocks[:2], blocks[2 : 2 + pieces], blocks[2 + pieces :]
        scores = do.dot(jnp.zeros((height, tile), jnp.float32), own, keys, transposed=True) * scale
        if soft_cap:
            scores = soft_cap * jnp.tanh(scores / soft_cap)
        is_seen = mask[...].astype(jnp.int32) == plan(ids, step, tables)[2]
        scores, keeps = jnp.where(is_seen, scores, -jnp.inf), so_far[0].ndim == 2
        peak = jnp.maximum(so_far[0], scores.max(1, keepdims=keeps))
        weights, share = jnp.exp(scores - spread(peak, scores.shape)), jnp.exp(so_far[0] - peak)
        total = do.dot(
            spread(share, (height, depth)) * so_far[2], weights.astype(own.dtype), values
        )
        return peak, share * so_far[1] + weights.sum(1, keepdims=keeps), total

    def whole_bands(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -rows % height), (0, 0)])

    folded = whole_bands(queries.transpose(0, 2, 3, 1, 4).reshape(batch, heads, rows, depth))
    blocks = [
        Block(folded, (height, depth), lambda ids, *_: (*ids[:3], 0), is_fixed=True),
        Block(whole_bands(kinds), (height, tile), mask_index),
    ]
    for pools in (kv.keys, kv.values):
        indices = (functools.partial(cache_index, piece) for piece in range(pieces))
        blocks += [Block(pools, (size, depth), index) for index in indices]
    count = parts + _NEAR_PARTS * bool(near)
    fold = Fold(
        "tree_attention",
        (batch, heads, bands, count),
        lambda ids, tables: plan(ids, jnp.int32(0), tables)[0],
        jnp.maximum((bounds[3] - bounds[0]).max(), 1),
        add,
        [x.astype(jnp.int32) for x in jax.tree.leaves((jnp.stack(bounds, 1), kv.table))],
        blocks,
        [Total((height,), LOWEST), Total((height,)), Total((height, depth), 0, count * depth)],
    )
    peaks, masses, totals = pallas.run(fold, backend)
    found = (lax.collapse(x, 2, 4) for x in (peaks.swapaxes(3, 4), masses.swapaxes(3, 4), totals))
    return [x[:, :, :rows].reshape(batch, heads, group, tokens, count, -1) for x in found]
