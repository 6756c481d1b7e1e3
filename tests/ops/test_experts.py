import dataclasses
import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import ops
from specdec.errors import SpecdecError
from specdec.ops.packing import decode_mxfp4
from specdec.ops.platforms import tuned

module = importlib.import_module("specdec.ops.experts")

# The last expert is never chosen. The first is always chosen, by more rows than one pass takes.
EXPERTS, WIDTH, INNER, BATCH, TOKENS = 6, 150, 75, 2, 100
CLAMP = ops.ClampedSwiglu(limit=0.7, alpha=1.702)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


X, SHARES = normal(BATCH, TOKENS, WIDTH), normal(BATCH, TOKENS, 3)
CHOSEN = 1 + normal(BATCH, TOKENS, EXPERTS - 2).argsort()[..., :3].astype(np.int32)
CHOSEN[..., 1] = 0
ALL = np.full(BATCH, TOKENS, np.int32)


@functools.cache
def mixture(format, native):
    """The weights, and the values that they hold. The unchosen expert would spoil any sum."""
    stacks, values = [], []
    for outputs, inputs in ((2 * INNER, WIDTH), (WIDTH, INNER)):
        matrices = normal(EXPERTS, outputs, inputs, seed=1) / np.float32(inputs**0.5)
        matrices[-1] = np.nan
        with np.errstate(invalid="ignore"):
            stacks.append(ops.make_stack(EXPERTS, matrices.__getitem__, format, native=native))
        each = (ops.make_weight(matrix, format, native=native) for matrix in matrices[:-1])
        values.append(np.array([ops.embed(weight, np.arange(outputs)) for weight in each]))
    biases = normal(EXPERTS, 2 * INNER, seed=2), normal(EXPERTS, WIDTH, seed=3)
    return jax.device_put(ops.ExpertWeights(*stacks, *biases, CLAMP)), values


def every_expert(x, shares, up, down, weights, chosen=CHOSEN, xp=np):
    y = xp.einsum("bth,enh->bten", x, up) + xp.asarray(weights.up_bias)[:-1]
    gate, value = xp.minimum(y[..., ::2], 0.7), xp.clip(y[..., 1::2], -0.7, 0.7)
    inner = gate / (1 + xp.exp(-1.702 * gate)) * (value + 1)
    outputs = xp.einsum("btem,ehm->bteh", inner, down) + xp.asarray(weights.down_bias)[:-1]
    return (shares[..., None] * xp.take_along_axis(outputs, chosen[..., None], 2)).sum(2)


@pytest.mark.parametrize("format", [name for name in ops.FORMATS if name != "float16"])
def test_the_native_mixture_is_right_and_a_token_has_the_same_bits_in_any_company(isa, format):
    weights, values = mixture(format, True)
    whole = np.asarray(ops.experts(X, CHOSEN, SHARES, weights, count=ALL))
    # Integer products round their activations too.
    tolerance = 0.05 if format.startswith("int") else 2e-5
    tolerance = 5e-4 if format == "int16" else tolerance
    np.testing.assert_allclose(whole, every_expert(X, SHARES, *values, weights), atol=tolerance)
    for counts in np.int32([(0, 0), (1, 0), (0, 2), (3, 4), (11, 0), (100, 93)]):
        live = (np.arange(TOKENS) < counts[:, None])[..., None]
        part = ops.experts(np.where(live, X, np.nan), CHOSEN, SHARES, weights, count=counts)
        np.testing.assert_array_equal(part, np.where(live, whole, 0))
    alone = ops.experts(X[1:, 99:], CHOSEN[1:, 99:], SHARES[1:, 99:], weights)
    np.testing.assert_array_equal(alone, whole[1:, 99:])


@pytest.mark.parametrize(
    ("format", "tokens"),
    [("float32", 100), ("bfloat16", 1), ("int16", 5), ("int4", 5), ("mxfp4", 5)],
)
def test_the_xla_mixture_is_right(format, tokens):
    weights, values = mixture(format, False)
    x, chosen, shares = (each[:, :tokens] for each in (X, CHOSEN, SHARES))
    expected = every_expert(x, shares, *values, weights, chosen)
    np.testing.assert_allclose(ops.experts(x, chosen, shares, weights), expected, atol=2e-5)


def test_fused_steps_match_xla(kernels):
    norm = ops.Norm(normal(WIDTH), normal(WIDTH, seed=1), 0.1, True)
    chosen = np.where(CHOSEN == 0, -7, CHOSEN)[:, :2]
    results = []
    for native in (False, True):
        weights = mixture("float32", native)[0]
        weights = ops.ExpertWeights(weights.up, weights.down, activation="gelu_tanh")
        operands = X[:, :2], chosen, SHARES[:, :2], weights
        results.append(ops.experts(*operands, norm=norm, residual=X[:, 2:4]))
    np.testing.assert_allclose(*results, atol=1e-4, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["_by_tiles", "_by_ragged_dot"])
def test_both_xla_forms_have_the_right_gradients(monkeypatch, form):
    monkeypatch.setattr(module, "_WEIGHTS_AT_ONCE", 4 * 2 * INNER * WIDTH)
    weights, values = mixture("float32", False)

    def ours(x, up, down):
        stacks = dataclasses.replace(weights, up=up.mT, down=down.mT)
        stacks = jax.tree.map(lambda leaf: leaf[: EXPERTS - 1], stacks)
        outputs = getattr(module, form)(
            x.reshape(-1, WIDTH), jnp.array(CHOSEN).reshape(-1, 3), stacks
        )
        return ((SHARES[..., None] * outputs.reshape(*SHARES.shape, -1)).sum(2) * X).sum()

    def plainly(x, up, down):
        return (every_expert(x, SHARES, up, down, weights, xp=jnp) * X).sum()

    found = [jax.jit(jax.grad(loss, (0, 1, 2)))(X, *values) for loss in (ours, plainly)]
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-3), *found)


def test_a_tpu_gets_a_ragged_product():
    export = jax.export.export(jax.jit(ops.experts), platforms=["tpu"])
    with tuned(forms="tpu"):
        exported = export(X, CHOSEN, SHARES, mixture("float32", False)[0])
    assert "ragged_dot" in exported.mlir_module()


def published_mxfp4():
    """Random codes, in groups of which some have only small ones, and their values."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, (70, 3, 32)) & rng.choice([15, 15, 11, 9, 8], (70, 3, 1))
    scales = rng.integers(90, 140, (70, 3), np.uint8)
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8]
    values = np.where(codes < 8, sizes, -sizes) * 2.0 ** (scales[..., None] - 127.0)
    blocks = (codes[..., ::2] + 16 * codes[..., 1::2]).astype(np.uint8)
    return decode_mxfp4(blocks, scales), values.reshape(70, 96).astype(np.float32)


def test_mxfp4_keeps_its_values_in_xla():
    matrix, values = published_mxfp4()
    weight = ops.make_weight(matrix, "mxfp4", native=False)
    np.testing.assert_array_equal(ops.embed(weight, np.arange(70)), values)


def test_packed_mxfp4_multiplies_as_its_values_do_in_float32(isa):
    matrix, values = published_mxfp4()
    small = ops.make_weight(matrix, "mxfp4", native=True)
    wide = ops.make_weight(values, "float32", native=True)
    np.testing.assert_array_equal(ops.embed(small, np.arange(70)), values)
    np.testing.assert_array_equal(ops.linear(X[..., :96], small), ops.linear(X[..., :96], wide))


def test_bad_arguments_are_refused(kernels):
    weights = mixture("int8", True)[0]
    for message, arguments in {
        "x must be": (X[..., 1:], CHOSEN, SHARES, weights),
        "chosen and shares": (X, CHOSEN[..., 1:], SHARES, weights),
        "Unknown activation": (X, CHOSEN, SHARES, dataclasses.replace(weights, gated=False)),
        "do not fit": (X, CHOSEN, SHARES, dataclasses.replace(weights, down=weights.up)),
    }.items():
        with pytest.raises(SpecdecError, match=message):
            ops.experts(*arguments)
    with pytest.raises(jax.errors.JaxRuntimeError, match="do not fit"):
        short = dataclasses.replace(weights, down_bias=weights.down_bias[1:])
        ops.experts(X, CHOSEN, SHARES, short).block_until_ready()
