"""The accelerators' attention kernel, interpreted, and the order of sums in 16 bits."""

import dataclasses

import jax
import numpy as np
import pytest

from specdec import ops
from specdec.ops.pages import PAGE
from specdec.ops.platforms import tuned
from tests.ops.test_attention import HEADS, SLOTS, Case, as_chain, as_ring, path_to, reference


def narrow(tree):
    return jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == np.float32 else x, tree)


def built(case):
    """In values that bfloat16 holds."""
    qkv, kv, layout = case.build(1)
    return *jax.tree.map(np.float32, narrow((qkv, kv))), layout


def in_pages(kv, layout):
    """Shuffled. The pages that are not in use hold NaN, which would spoil any sum."""
    caches = np.array([kv.keys, np.nan_to_num(kv.values, nan=1e30)])
    caches = caches.reshape(2, 3, HEADS, -1, PAGE, caches.shape[-1]).swapaxes(1, 2).copy()
    ends, width = layout.length + layout.start + layout.count, caches.shape[3]
    caches[:, :, np.arange(width) * PAGE >= ends[:, None]] = np.nan
    order = np.random.default_rng(0).permutation(3 * width)
    pools = caches.reshape(2, 1, HEADS, 3 * width, -1)[:, :, :, order]
    table = np.int32(order.argsort().reshape(3, width))
    return ops.KV(*pools.reshape(2, 1, HEADS, -1, caches.shape[-1]), table=table)


def check(case, qkv, kv, layout, expected):
    run = jax.jit(lambda *x: ops.attention(*x, native=False, **case.options)[0])
    traced = run.trace(qkv, narrow(kv), layout)
    assert "tree_attention" in str(traced.jaxpr)
    found = traced.lower().compile()(qkv, narrow(kv), layout)
    np.testing.assert_allclose(found, expected, atol=0.01)  # The weights are rounded.


def test_a_tree_over_pages_matches_numpy_and_keeps_nan_to_the_tokens_that_see_it(backend):
    case = Case(2, 128, 18 * PAGE, dict(scale=0.1, soft_cap=3.0))
    qkv, kv, layout = built(case)
    qkv[0, 3, :, -1] = np.nan
    expected = reference(case, qkv, kv, layout)[0]
    assert 0 < np.isnan(expected[0, :, 0]).sum() < layout.count[0]
    check(case, qkv, in_pages(kv, layout), layout, expected)


@pytest.mark.parametrize("is_causal", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_chain_in_a_ring_matches_numpy(backend, is_causal):
    case = Case(4, 128, 150, dict(scale=0.1, window=2 * PAGE + 1 - SLOTS))
    qkv, kv, layout = built(case)
    layout = as_chain(layout, is_causal)
    ring = as_ring(kv, layout.length + layout.start, 2 * PAGE)
    ring = dataclasses.replace(ring, values=np.nan_to_num(ring.values, nan=1e30))
    check(case, qkv, ring, layout, reference(case, qkv, kv, layout)[0])


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("group", "capacity", "settings"),
    [(1, 320, {}), (3, 800, {}), (3, 320, {"forms": "gpu", "kernels": "triton"})],
)
def test_in_bfloat16_a_token_in_a_tree_has_the_bits_that_it_has_alone(group, capacity, settings):
    case = Case(group, 64, capacity, dict(scale=0.1))
    qkv, kv, layout = built(case)
    layout = dataclasses.replace(layout, length=np.minimum(layout.length, capacity - 40))
    layout = dataclasses.replace(layout, positions=layout.positions - [[40 - SLOTS], [0], [0]])
    kv = narrow(ops.KV(*np.nan_to_num([kv.keys, kv.values])))
    with tuned(**settings):
        tree, written = case.run(qkv, kv, layout, native=False)
        np.testing.assert_allclose(tree, reference(case, qkv, kv, layout)[0], atol=0.01)
        for t in range(layout.count[0]):
            path = path_to(layout.start[0] + t, layout.parents[0])[:-1]
            length, count = layout.length + np.int32([len(path), 0, 0]), np.int32([1, 0, 0])
            kept = ops.keep_path(
                [written],
                layout.length,
                np.int32([path + [0] * (SLOTS - len(path))] * 3),
                length - layout.length,
                native=False,
            )
            root = np.full((3, 1), -1, np.int32)
            alone = ops.Layout(length, 0 * count, count, root, length[:, None], is_chain=True)
            found = case.run(qkv[:, t : t + 1], kept[0], alone, native=False)[0]
            np.testing.assert_array_equal(found[0, 0], tree[0, t])


@pytest.mark.parametrize("tokens", [1, 16, 256])
def test_the_kernel_lowers_for_a_tpu(tokens):
    def shaped(*shape, dtype="int32"):
        return jax.ShapeDtypeStruct(shape, dtype)

    pool = shaped(1, 8, 65_536, 128, dtype="bfloat16")
    kv, qkv = (
        ops.KV(pool, pool, table=shaped(2, 1032)),
        shaped(2, tokens, 8, 6, 128, dtype="bfloat16"),
    )
    layout = ops.Layout(*[shaped(2)] * 3, *[shaped(2, tokens)] * 2)
    with tuned(forms="tpu", kernels=True, is_absent=True):
        traced = jax.jit(lambda *x: ops.attention(*x, native=False, scale=0.1)).trace(
            qkv, kv, layout
        )
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
