"""A container's CPU quota."""

import os
import subprocess
import sys

import pytest

from specdec import limits

V1 = {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("group", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/a", {"a/cpu.max": "800000 100000", "cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("3:cpu,cpuacct:/docker/x\n2:cpuset:/", V1, 3),
        ("3:cpu,cpuacct:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, None),
    ],
)
def test_the_tightest_quota_counts(tmp_path, group, files, threads):
    for name, text in (files | {"own": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.cpu_quota(tmp_path / "own", tmp_path) == threads


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_xla_starts_no_more_threads_than_the_quota_allows():
    code = """
import pathlib
from specdec import limits
limits.cpu_quota, limits.usable_cores = lambda: 3, lambda: set(range(64))
limits.limit_threads()
import jax
jax.numpy.zeros(1).block_until_ready()
print(sum("XLAEigen" in x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    env = {k: x for k, x in os.environ.items() if "NPROC" not in k and k != "JAX_NUM_CPU_DEVICES"}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=env)) == 3
