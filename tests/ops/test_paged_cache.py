"""A paged cache against the dense one with the same entries."""

import dataclasses

import jax
import numpy as np
import pytest

from specdec import ops
from specdec.ops.pages import PAGE
from specdec.ops.platforms import tuned

ROWS, HEADS, GROUP, DEPTH, TOKENS = 4, 2, 2, 16, 6
SHORT, LONG = 3 * PAGE, 18 * PAGE  # XLA reads a short cache whole, and a long one in blocks.
PARENTS = np.tile(np.int32([-1, 0, 0, 1, 2, 4]), (ROWS, 1))
DEPTHS = np.int32([0, 1, 1, 2, 2, 3])
COUNT = np.int32([6, 5, 0, 6])


def lengths(capacity):
    """A row that fills its pages, one that crosses into a new page, an idle and an empty one."""
    return np.int32([capacity - TOKENS, 2 * PAGE - 2, 7, 0])


def dense(capacity, ends, unused):
    caches = np.random.default_rng(0).standard_normal((2, ROWS, HEADS, capacity, DEPTH), np.float32)
    for row, end in enumerate(ends):
        caches[:, row, :, end:] = [[[[np.nan]]], [[[unused]]]]
    return ops.KV(*caches)


def paged(kv, ends, pools, unused):
    """In shuffled pages. As in a scheduler, page 0 stands for those that a row does not have."""
    each, width = ROWS // pools, kv.capacity // PAGE
    rng, pages = np.random.default_rng(1), each * width + 3
    table = np.concatenate([1 + rng.permutation(pages - 1)[: each * width] for _ in range(pools)])
    table = table.reshape(ROWS, width) * (np.arange(width) * PAGE < ends[:, None])
    stored = np.empty((2, pools, HEADS, pages, PAGE, DEPTH), np.float32)
    stored[0], stored[1] = np.nan, unused
    caches = np.reshape([kv.keys, kv.values], (2, ROWS, HEADS, width, PAGE, DEPTH))
    for row, page in zip(*table.nonzero(), strict=True):
        stored[:, row // each, :, table[row, page]] = caches[:, row, :, page]
    return ops.KV(*stored.reshape(2, pools, HEADS, -1, DEPTH), table=table.astype(np.int32))


def check_attention(capacity, pools, *, native, atol, window=None, unused=np.nan):
    length = lengths(capacity)
    layout = ops.Layout(length, 0 * length, COUNT, PARENTS, length[:, None] + DEPTHS)
    shape = ROWS, TOKENS, HEADS, GROUP + 2, DEPTH
    qkv = np.random.default_rng(2).standard_normal(shape, np.float32)
    kv, ends = dense(capacity, length, unused), length + COUNT
    (expected, whole), (actual, pooled) = (
        jax.device_get(ops.attention(qkv, x, layout, native=native, scale=0.3, window=window))
        for x in (kv, paged(kv, ends, pools, unused))
    )
    assert np.isfinite(actual).all() and actual[0].all()
    np.testing.assert_allclose(actual, expected, 0, atol)
    # The whole pools, so that a write to another row's page would show.
    jax.tree.map(np.testing.assert_array_equal, pooled, paged(whole, ends, pools, unused))


@pytest.mark.parametrize(("pools", "window"), [(1, None), (2, 45)])
def test_native_attention_in_pages_has_the_bits_of_a_dense_cache(isa, pools, window):
    check_attention(LONG, pools, native=True, atol=0, window=window)


@pytest.mark.parametrize(
    ("capacity", "pools", "window"), [(SHORT, 1, None), (LONG, 2, None), (LONG, 1, 20)]
)
def test_xla_attention_in_pages_matches_a_dense_cache(capacity, pools, window):
    check_attention(capacity, pools, native=False, atol=1e-5, window=window)


@pytest.mark.parametrize(("kernels", "pools", "window"), [("triton", 2, 45), (False, 2, None)])
def test_a_gpus_attention_in_pages_matches_a_dense_cache(kernels, pools, window):
    """A GPU never stores NaN as a value."""
    with tuned(forms="gpu", kernels=kernels):
        check_attention(SHORT, pools, native=False, atol=1e-5, window=window, unused=1e30)


@pytest.mark.parametrize("pools", [1, 2])
@pytest.mark.parametrize("native", [False, True])
def test_keep_path_moves_entries_between_pages(kernels, native, pools):
    length, count = lengths(SHORT), np.int32([3, 4, 0, 1])
    path = np.int32([[0, 2, 5, 99], [1, 2, 4, 5], [1, 2, 3, 4], [3, 0, 0, 0]])
    kv, ends = dense(SHORT, length + TOKENS, np.nan), length + TOKENS
    layers = [kv, dataclasses.replace(kv, keys=-kv.keys)]
    given = [paged(layer, ends, pools, np.nan) for layer in layers]
    actual = ops.keep_path(given, length, path, count, native=native)
    for layer, kept in zip(layers, actual, strict=True):
        moved = np.array([layer.keys, layer.values])
        for row, first in enumerate(length):
            rows = moved[:, row]
            rows[:, :, first : first + count[row]] = rows[:, :, first + path[row, : count[row]]]
        jax.tree.map(
            np.testing.assert_array_equal, kept, paged(ops.KV(*moved), ends, pools, np.nan)
        )
