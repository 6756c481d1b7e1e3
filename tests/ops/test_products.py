"""An accelerator's products with quantized matrices and experts. The kernels are interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import ops
from specdec.models.precision import Precision
from specdec.ops.grids import FP8, Grid
from specdec.ops.platforms import tuned


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def bfloat16(values):
    return np.asarray(values).astype(jnp.bfloat16).astype(float)


def operands(format, tokens, outputs=150):
    # Neither size fills its last tile.
    source = normal(outputs, 500)
    if format == FP8:
        levels = source.astype(jnp.float8_e4m3fn).view(np.int8)
        source = Grid(FP8, levels, np.abs(normal(outputs, 8)))
    weight = ops.make_weight(source, format, native=False)
    return normal(1, tokens, 500) / 32, weight, np.asarray(weight.dequantize(), float)


def by_kernel(function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    assert "product" in str(traced.jaxpr)
    return np.asarray(traced.lower().compile()(*arguments))


@pytest.mark.parametrize(
    ("format", "tokens"), [("int8", 1), ("int4", 70), ("mxfp4", 3), (FP8, 3)], ids=str
)
def test_the_product_matches_numpy(backend, format, tokens):
    x, weight, matrix = operands(format, tokens, 192 if backend == "mosaic" else 150)
    found = by_kernel(lambda *x: ops.linear(*x, out_dtype="float32"), x.astype("bfloat16"), weight)
    np.testing.assert_allclose(found, bfloat16(x) @ bfloat16(matrix), atol=2e-5)


@pytest.mark.parametrize("kernels", [False, "triton"])
def test_in_float32_nothing_is_rounded(kernels):
    x, weight, matrix = operands("int4", 1)
    with tuned(forms="gpu", kernels=kernels):
        traced = jax.jit(ops.linear).trace(x, weight)
    assert ("dot_general" in str(traced.jaxpr)) == bool(kernels)
    np.testing.assert_allclose(traced.lower().compile()(x, weight), x @ matrix, atol=2e-5)


def mixture(format, tokens):
    """Two rows, whose dead tokens alone choose the last expert. That would spoil any sum."""
    matrices = [normal(5, 128, 64) / 8, normal(5, 64, 64) / 8]
    for stack in matrices:
        stack[-1] = np.nan
    with np.errstate(invalid="ignore"):
        stacks = [ops.make_stack(5, x.__getitem__, format, native=False) for x in matrices]
    weights = ops.ExpertWeights(*stacks, down_bias=normal(5, 64))
    up, down = (x if format == "bfloat16" else jax.vmap(type(x).dequantize)(x) for x in stacks)
    x, shares = bfloat16(normal(2, tokens, 64)), normal(2, tokens, 2)
    count = np.int32([tokens, tokens // 2])
    live = np.arange(tokens) < count[:, None]
    chosen = np.where(live[..., None], normal(2, tokens, 3).argsort()[..., :2] + 1, 4)
    chosen[live, 0] = 0  # More rows than a tile holds.
    y = np.einsum("bth,btkhn->btkn", x, bfloat16(up)[chosen])
    inner = bfloat16(y[..., ::2] / (1 + np.exp(-y[..., ::2])) * y[..., 1::2])
    y = np.einsum("btkm,btkmh->btkh", inner, bfloat16(down)[chosen]) + weights.down_bias[chosen]
    arguments = x.astype("bfloat16"), chosen, shares, weights, count
    return arguments, live, (shares[..., None] * y).sum(2)[live]


def mix(x, chosen, shares, weights, count):
    return ops.experts(x, chosen, shares, weights, count=count)


@pytest.mark.parametrize(("format", "tokens"), [("bfloat16", 1), ("int4", 14)])
def test_the_experts_kernel_matches_numpy_and_reads_none_for_dead_tokens(backend, format, tokens):
    if (backend, format) == ("tpu", "bfloat16"):
        pytest.skip("A TPU has a ragged product of its own.")
    arguments, live, expected = mixture(format, tokens)
    found = by_kernel(mix, *arguments)
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found[live], expected, atol=0.01)


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
def test_a_gpu_without_kernels_reads_few_experts_in_a_reduction(format):
    arguments, live, expected = mixture(format, 2)
    with tuned(forms="gpu"):
        traced = jax.jit(mix).trace(*arguments)
    assert "dot_general" not in str(traced.jaxpr)
    np.testing.assert_allclose(traced.lower().compile()(*arguments)[live], expected, atol=0.05)


def test_gradients_pass_the_experts_kernel():
    (x, chosen, *rest), _, _ = mixture("bfloat16", 3)
    gradient = jax.jit(jax.grad(lambda x: mix(x, chosen % 4, *rest).sum()))
    expected = gradient(np.float32(x))
    with tuned(forms="gpu", kernels="triton"):
        np.testing.assert_allclose(gradient(np.float32(x)), expected, atol=1e-5)


def test_float16_weights_take_activations_beyond_their_range():
    weight = ops.make_weight(normal(40, 64), "float16", native=False)
    sizes = np.float32([1e-2, 1, 1e9])[:, None]
    x = normal(1, 3, 64) * sizes
    np.testing.assert_allclose(ops.linear(x, weight) / sizes, x @ weight / sizes, atol=0.01)


def test_small_gradients_pass_float16_weights():
    weight = ops.make_weight(normal(40, 64), "float16", native=False)
    gradient = jax.grad(lambda x: 1e-9 * ops.linear(x, weight).sum())(normal(1, 1, 64))
    np.testing.assert_allclose(1e9 * gradient[0, 0], np.float32(weight).sum(1), atol=1e-4)


@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4"])
def test_the_kernel_lowers_for_a_tpu(format):
    shaped = jax.ShapeDtypeStruct
    stacks = [
        jax.tree.map(
            lambda x: x.update(shape=(128, *x.shape)),
            ops.abstract_weight(*sizes, format, native=False),
        )
        for sizes in ((1536, 2048), (2048, 768))
    ]
    x, route = shaped((1, 16, 2048), "bfloat16"), [shaped((1, 16, 8), x) for x in "if"]
    with tuned(forms="tpu", kernels=True, is_absent=True):
        traced = jax.jit(ops.experts).trace(x, *route, ops.ExpertWeights(*stacks))
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_gradients_reach_the_inputs():
    x, weight, matrix = operands("int8", 1)
    with tuned(forms="gpu"):
        gradient = jax.jit(jax.grad(lambda x, weight: ops.linear(x, weight).sum()))(x, weight)
    np.testing.assert_allclose(gradient, np.broadcast_to(matrix.sum(1), x.shape), atol=1e-4)


@pytest.mark.parametrize(
    ("format", "settings", "is_split", "message"),
    [
        ("int16", {"forms": "tpu"}, False, "is for CPUs"),
        ("int8", {"forms": "gpu", "kernels": False}, False, "slows down passes of several"),
        ("int4", {"forms": "gpu"}, True, "slows down"),
        ("int16", {}, True, None),
    ],
)
def test_weights_that_cannot_be_faster_come_with_a_warning(
    recwarn, format, settings, is_split, message
):
    with tuned(**settings):
        Precision(False, "bfloat16", format).warn_if_slow(is_split)
    assert [message in str(each.message) for each in recwarn] == [True] * bool(message)
