import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import ops
from specdec.errors import SpecdecError

MATRIX = np.random.default_rng(0).standard_normal((70, 150), np.float32)
# Root-mean-square errors on unit Gaussians. Plain rounding to int4 gives 0.085.
ERRORS = {"int16": 0.0002, "int8": 0.0056, "int5": 0.039, "int4": 0.076}


def round_trip(matrix, format, native):
    weight = ops.make_weight(matrix, format, native=native)
    assert weight.shape == matrix.shape[::-1]
    return np.asarray(ops.embed(weight, np.arange(len(matrix))))


def check_formats(native):
    for dtype in (np.float32, np.float16, jnp.bfloat16):
        matrix = MATRIX.astype(dtype)
        matrix[3], matrix[4, :3] = 0, (3e-7, -6e-5, 0)
        exact = matrix.astype(np.float32)
        for view in (matrix, np.asfortranarray(matrix), np.repeat(matrix, 2, axis=1)[:, ::2]):
            view.flags.writeable = False
            np.testing.assert_array_equal(round_trip(view, "float32", native), exact)
            rounded = exact.astype(jnp.bfloat16).astype(np.float32)
            np.testing.assert_array_equal(round_trip(view, "bfloat16", native), rounded)
            for format, error in ERRORS.items():
                restored = round_trip(view, format, native)
                assert np.std(restored - exact) < error
                assert not restored[3].any()


def test_packed_weights_hold_the_matrix(isa):
    check_formats(native=True)


def test_xla_weights_hold_the_matrix():
    check_formats(native=False)


@pytest.mark.parametrize("format", ["bfloat16", "int16", "int8"])
@pytest.mark.parametrize("native", [False, True])
def test_a_large_matrix_is_converted_in_parts_and_adopted_without_a_copy(kernels, format, native):
    matrix = np.tile(MATRIX, (250, 1))
    weight = ops.make_weight(matrix, format, native=native)
    placed = jax.device_put(weight)
    for host, device in zip(jax.tree.leaves(weight), jax.tree.leaves(placed), strict=True):
        assert device.unsafe_buffer_pointer() == host.ctypes.data
    if native:
        assert weight.panels.nbytes == ops.weight_bytes(*matrix.shape, format)
    ids = np.arange(len(matrix)).reshape(250, 70)
    assert (np.asarray(ops.embed(placed, ids)) == round_trip(MATRIX, format, native)).all()
    compiled = jax.jit(ops.embed).lower(placed, ids[:1, :4]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < matrix.size // 8


@pytest.mark.parametrize("format", ERRORS)
def test_quantizing_does_not_hide_nan(isa, format):
    matrix = MATRIX.copy()
    matrix[5, 40] = np.nan
    restored = round_trip(matrix, format, native=True)
    assert np.isnan(restored[5, 40])
    assert np.isnan(restored).sum() == (32 if format == "int8" else 150)  # All that share a scale.


def test_packed_int16_keeps_nearly_all_bfloat16_weights_exact(isa):
    matrix = MATRIX.astype(jnp.bfloat16)
    assert np.mean(round_trip(matrix, "int16", native=True) == matrix.astype(np.float32)) > 0.94


def test_packed_int8_is_closer_than_rounding_to_each_groups_peak(isa):
    groups = MATRIX[:, :128].reshape(-1, 32)
    steps = np.abs(groups).max(axis=1, keepdims=True) / 127
    plain = np.std(np.rint(groups / steps) * steps - groups)
    assert np.std(round_trip(groups, "int8", native=True) - groups) < 0.94 * plain


def test_embedding_has_a_gradient():
    table = jnp.asarray(MATRIX.T, jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda table: ops.embed(table, np.array([2, 2, 0])).sum()))(table)
    assert np.asarray(gradient)[7, :4].tolist() == [1, 0, 2, 0]


def test_bad_matrices_and_formats_are_refused():
    with pytest.raises(SpecdecError, match="Unknown weight format"):
        ops.make_weight(MATRIX, "int3", native=False)
    for matrix in (MATRIX[0], MATRIX[:0], MATRIX.astype(np.int8)):
        with pytest.raises(SpecdecError, match="non-empty matrix"):
            ops.make_weight(matrix, "int8", native=False)
