"""Weights that were published quantized keep their values, in every form."""

import jax
import numpy as np
import pytest

from specdec import ops
from specdec.errors import SpecdecError
from specdec.ops.grids import FP8, Grid, GridFormat, common_format
from specdec.ops.platforms import tuned

# The last block is short, and so is the last panel.
INPUTS, OUTPUTS = 352, 70
NESTED = dict(has_bases=True, has_steps=True, has_shifts=True)
FORMATS = {
    "Q2_K": GridFormat(0, 3, 256, 16, **NESTED),
    "Q3_K": GridFormat(-4, 3, 256, 16, has_steps=True),
    "Q4_0": GridFormat(-8, 7, 32, 32),
    "Q4_K": GridFormat(0, 15, 256, 32, **NESTED),
    "Q5_1": GridFormat(0, 31, 32, 32, has_bases=True),
    "Q6_K": GridFormat(-32, 31, 256, 16, has_steps=True),
    "Q8_0": GridFormat(-128, 127, 32, 32),
    "GPTQ": GridFormat(-128, 127, 128, 128, has_bases=True, has_shifts=True, is_wide=True),
    "FP8": FP8,
}


def random_grid(format):
    """The grid, and its weights by the definition."""
    rng = np.random.default_rng(format.bits)
    levels = rng.integers(format.low, format.high + 1, (OUTPUTS, INPUTS)).astype(np.int8)
    if format.is_fp8:
        levels[(levels & 127) == 127] = 0
    else:
        levels[0], levels[1] = format.low, format.high

    def part(is_present, period, draw, usual):
        stored = draw((OUTPUTS, -(-INPUTS // period))) if is_present else None
        return stored, usual if stored is None else np.repeat(stored, period, 1)[:, :INPUTS]

    def floats(shape):  # Some are subnormal in float16.
        values = rng.standard_normal(shape) * np.logspace(-6, -2, OUTPUTS)[:, None]
        return values.astype("bfloat16" if format.is_wide else np.float16).astype(np.float32)

    def whole(shape):
        return rng.integers(-64, 64, shape, np.int8)

    stored, (scales, bases, steps, shifts) = zip(
        part(True, format.span, floats, 1),
        part(format.has_bases, format.span, floats, 0),
        part(format.has_steps, format.group, whole, 1),
        part(format.has_shifts, format.group, whole, 1),
        strict=True,
    )
    numbers = (levels.view("float8_e4m3fn") if format.is_fp8 else levels).astype(np.float32)
    return Grid(format, levels, *stored), scales * steps * numbers + bases * shifts


def values_of(weight):
    return np.asarray(ops.embed(weight, np.arange(weight.shape[1])))


@pytest.mark.parametrize("name", FORMATS)
def test_every_form_holds_the_values(kernels, name):
    grid, exact = random_grid(FORMATS[name])
    np.testing.assert_array_equal(grid.dequantize(), exact)
    for native in (True, False):
        weight = ops.make_weight(grid, grid.format, native=native)
        np.testing.assert_array_equal(values_of(weight), exact)


@pytest.mark.parametrize("name", FORMATS)
def test_the_native_product_is_right_and_the_same_in_any_company(isa, name):
    grid, exact = random_grid(FORMATS[name])
    weight = ops.make_weight(grid, grid.format, native=True)
    rng = np.random.default_rng(0)
    # Whole numbers that reach 127 in every run are not rounded. The first two are the extremes.
    x = rng.integers(-127, 128, (1, 14, INPUTS)).astype(np.float32)
    x[0, 0], x[0, 1], x[..., ::16] = 127, -127, 127
    x *= np.repeat(np.exp2(rng.integers(-3, 3, INPUTS // 32)), 32)
    whole = np.asarray(ops.linear(x, weight, count=np.array([14])))
    size = np.abs(x) @ np.abs(exact).T
    np.testing.assert_allclose(whole / size, x.astype(float) @ exact.T / size, atol=1e-6)
    for count in range(1, 8):
        part = ops.linear(x, weight, count=np.array([count]))
        np.testing.assert_array_equal(np.asarray(part)[:, :count], whole[:, :count])


@pytest.mark.parametrize("names", [("Q4_K", "Q6_K"), ("Q4_0", "Q5_1", "Q2_K"), ("Q4_K", "GPTQ")])
def test_grids_of_several_formats_fuse_exactly(kernels, names):
    grids, exact = zip(*(random_grid(FORMATS[name]) for name in names), strict=True)
    format = common_format(grid.format for grid in grids)
    assert format.bits == {"Q6_K": 6, "Q5_1": 6, "GPTQ": 8}[names[1]]
    weight = ops.make_weight(Grid.concatenate(grids, format), format, native=True)
    np.testing.assert_array_equal(values_of(weight), np.concatenate(exact))
    assert common_format([format, FP8]) is common_format([format, None]) is None
    with pytest.raises(SpecdecError, match="does not lie on"):
        ops.make_weight(Grid.concatenate(grids, format), grids[0].format, native=True)


@pytest.mark.parametrize(("name", "kernel"), [("Q4_K", True), ("Q6_K", True), ("Q3_K", False)])
def test_the_product_on_a_gpu(name, kernel):
    """The kernel is interpreted."""
    grid, exact = random_grid(FORMATS[name])
    weight = ops.make_weight(grid, grid.format, native=False)
    x = np.random.default_rng(0).standard_normal((1, 3, INPUTS), np.float32)
    with tuned(forms="gpu", kernels="triton"):
        traced = jax.jit(ops.linear).trace(x, weight)
    assert ("pallas_call" in str(traced.jaxpr)) == kernel
    size = np.abs(x) @ np.abs(exact).T
    actual = traced.lower().compile()(x, weight)
    np.testing.assert_allclose(actual / size, x @ exact.T / size, atol=1e-6)
