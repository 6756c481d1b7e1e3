import os
import re
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from specdec import ops
from specdec.errors import SpecdecError
from specdec.ops import native as loader

HEADS, DEPTH, CAPACITY, TOKENS = 2, 64, 1031, 3
WIDTH = HEADS * DEPTH


def inputs(rows, native):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((3 * WIDTH, WIDTH), np.float32) / 10
    weight = ops.make_weight(matrix, "int8" if native else "float32", native=native)
    kv = ops.KV(*rng.standard_normal((2, rows, HEADS, CAPACITY, DEPTH), np.float32))
    x = rng.standard_normal((rows, TOKENS, WIDTH), np.float32)
    return weight, (x, kv, 300 + np.arange(rows, dtype=np.int32))


def decode(weight, state):
    """A loop that uses every operation, as decoding does."""
    native = isinstance(weight, ops.Packed)

    def step(state):
        x, kv, length = state
        rows = len(x)
        qkv = ops.linear(x, weight, norm=ops.Norm(jnp.ones(WIDTH)))
        parents = jnp.tile(jnp.array([-1, 0, 0]), (rows, 1))
        count = jnp.full(rows, TOKENS)
        layout = ops.Layout(length, 0 * count, count, parents, length[:, None] + parents + 1)
        qkv = qkv.reshape(rows, TOKENS, HEADS, 3, DEPTH)
        out, kv = ops.attention(qkv, kv, layout, native=native, scale=0.1)
        path = jnp.where(out[:, 0, :1] > 0, jnp.array([0, 2]), jnp.array([0, 1]))
        (kv,) = ops.keep_path([kv], length, path, count - 1, native=native)
        return x + out, kv, length + 2

    return lax.fori_loop(0, 20, lambda _, state: step(state), state)


def assert_same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("native", [False, True])
def test_a_loop_copies_no_cache_and_no_weight(kernels, native):
    program = jax.jit(decode, donate_argnums=1).lower(*inputs(2, native)).compile()
    cache_bytes = 2 * HEADS * CAPACITY * DEPTH * 4
    assert program.memory_analysis().temp_size_in_bytes < cache_bytes * (0.03 if native else 0.95)
    large = rf"\[[\d,]*({CAPACITY},{DEPTH}|6,34,64|{WIDTH},{3 * WIDTH})\]"
    assert re.search(large, program.as_text())
    assert not re.findall(rf"{large}\S* (?:copy|convert|transpose)\(", program.as_text())


def test_concurrent_calls_agree(kernels):
    arguments = inputs(2, native=True)
    run = jax.jit(decode)
    expected = run(*arguments)
    with ThreadPoolExecutor(20) as pool:
        for result in pool.map(lambda _: jax.block_until_ready(run(*arguments)), range(40)):
            assert_same(result, expected)


def check_transformations():
    weight, state = inputs(4, native=True)
    expected = jax.jit(decode)(weight, state)
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    rows = PartitionSpec(("data", "model"))
    sharded = jax.shard_map(decode, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows)
    assert_same(jax.jit(sharded)(weight, state), expected)
    for transform in (jax.pmap, jax.vmap):
        stacked = transform(decode, in_axes=(None, 0))(
            weight, jax.tree.map(lambda x: x[:, None], state)
        )
        assert_same(jax.tree.map(lambda x: np.asarray(x)[:, 0], stacked), expected)

    # The XLA forms run on a cache that is split by row and head, without gathering it.
    weight, (x, kv, length) = inputs(4, native=False)
    expected = jax.jit(decode)(weight, (x, kv, length))
    split = jax.device_put(kv, NamedSharding(mesh, PartitionSpec("data", "model")))
    program = jax.jit(decode).lower(weight, (x, split, length)).compile()
    assert not re.findall(rf"(?:{CAPACITY}|256),{DEPTH}\]\S* all-", program.as_text())
    np.testing.assert_allclose(program(weight, (x, split, length))[0], expected[0], atol=1e-3)


def test_operations_work_under_shard_map_pmap_vmap_and_sharding(kernels):
    # The number of devices is fixed when a process starts.
    root = str(Path(ops.__file__).parents[2])
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": root}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=300)


def test_the_kernels_are_built_where_there_is_a_compiler(monkeypatch):
    if jax.default_backend() != "cpu" or not shutil.which("c++"):
        pytest.skip("needs the CPU backend and a compiler")
    monkeypatch.delenv("SPECDEC_KERNELS", raising=False)
    assert ops.native_available(), "run: python setup.py build_ext --inplace"


def test_the_environment_can_turn_the_kernels_off(monkeypatch):
    monkeypatch.setenv("SPECDEC_KERNELS", "xla")
    assert not ops.native_available()
    assert ops.instruction_set() == "xla"
    monkeypatch.setenv("SPECDEC_KERNELS", "sse")
    with pytest.raises(SpecdecError, match="SPECDEC_KERNELS"):
        ops.native_available()


@pytest.mark.parametrize("cause", ["not built", "libbroken", "another version", "FFI version"])
def test_an_unusable_library_warns_once_and_falls_back(kernels, monkeypatch, tmp_path, cause):
    path = tmp_path / "libbroken.so"
    if cause == "libbroken":
        path.write_bytes(b"not a library")
    elif cause != "not built":
        path.symlink_to(loader.LIBRARY_PATH)
    if cause == "another version":
        monkeypatch.setattr(loader, "INTERFACE_VERSION", 0)
    if cause == "FFI version":
        monkeypatch.setattr(loader, "runtime_ffi_version", lambda: (0, 1))
    monkeypatch.setattr(loader, "LIBRARY_PATH", path)
    with pytest.warns(RuntimeWarning, match=f"slower.*{cause}"):
        assert not ops.native_available()
    with warnings.catch_warnings(action="error"):
        assert ops.instruction_set() == "xla"
    with pytest.raises(SpecdecError, match="native=False"):
        ops.make_weight(np.ones((2, 2), np.float32), "int8", native=True)


if __name__ == "__main__":
    check_transformations()
