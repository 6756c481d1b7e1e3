"""The native passes over the vocabulary, against NumPy and JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from specdec import ops
from specdec.ops import native, reductions

pytestmark = pytest.mark.skipif(not ops.native_available(), reason="needs the CPU kernels")
SIZES = [1, 7, 128, 1000, 49_157]


@pytest.fixture(params=native.INSTRUCTION_SETS)
def run(request, monkeypatch):
    monkeypatch.setenv("SPECDEC_KERNELS", request.param)

    def run(function, *arrays):
        with reductions.natively(True):
            program = jax.jit(lambda *x: function(*x)).lower(*arrays)
        assert "specdec_" in program.as_text()
        return jax.tree.map(np.asarray, program.compile()(*arrays))

    jax.clear_caches()
    return run


def logits_of(size):
    return np.random.default_rng(size).normal(0, 5, (6, size)).astype(np.float32)


def test_the_normalizer_is_precise_and_keeps_what_is_not_finite(run):
    for size in SIZES:
        logits = logits_of(size)
        logits[0, 0], logits[1, 1:], logits[4, -1], logits[5, 0] = 40, -np.inf, np.nan, np.inf
        found = run(reductions.log_normalizer, logits)
        expected = special.logsumexp(np.float64(logits[:4]), 1)
        np.testing.assert_allclose(found[:4], expected, rtol=3e-7, atol=3e-7)
        assert np.isnan(found[4:]).all()


def test_the_top_tokens_come_in_order_and_ties_go_to_the_lowest_id(run):
    for size, k in zip(SIZES, (1, 7, 5, 200, 64), strict=True):
        logits = logits_of(size)
        logits[0], logits[1], logits[2, 2:] = np.round(logits[0]), 3, -np.inf
        logits[3], logits[4, ::2] = np.sort(logits[3]), np.nan
        (top, ids), best = run(
            lambda x, k=k: (reductions.top_k(x, k), reductions.first_argmax(x)), logits
        )
        ranked = np.where(np.isnan(logits), -np.inf, logits)
        expected = np.argsort(-ranked, axis=1, kind="stable")[:, :k]
        np.testing.assert_array_equal(ids, expected)
        np.testing.assert_array_equal(top, np.take_along_axis(ranked, expected, 1))
        np.testing.assert_array_equal(best, expected[:, 0])


def test_the_smallest_cover_is_that_of_a_sort(run):
    for size in SIZES:
        gaps = np.abs(logits_of(size))
        gaps[1], gaps[2, 1::2], gaps[3] = np.round(gaps[1]), np.inf, 1 + gaps[3] * 1e-6
        weights = np.random.default_rng(0).integers(1, 1000, gaps.shape, np.int32)
        needed = np.int32(np.ceil(weights.sum(1) * [1, 0.5, 0.9, 0.3, 0, 1.5]))
        order = np.argsort(gaps, 1)
        short = np.cumsum(np.take_along_axis(weights, order, 1), 1) < needed[:, None]
        rising = np.pad(np.sort(gaps, 1), ((0, 0), (0, 1)), constant_values=np.inf)
        expected = np.where(needed > 0, rising[np.arange(6), short.sum(1)], 0)
        found = run(reductions.smallest_cover, gaps, weights, needed)
        np.testing.assert_array_equal(found, expected)


def test_the_noise_is_jaxs(run):
    keys = np.random.default_rng(0).integers(0, 2**32, (4, 2), np.uint32)
    found = run(lambda x: [reductions.gumbel(x, size) for size in SIZES], keys)
    expected = reductions.gumbel(jnp.asarray(keys), SIZES[-1])
    np.testing.assert_allclose(found[-1], expected, rtol=1e-6, atol=1e-6)
    for noise in found:
        np.testing.assert_array_equal(noise, found[-1][:, : noise.shape[1]])
