from types import SimpleNamespace

import jax
import pytest

from specdec import SpecdecError
from specdec.models.config import declare_parameters
from specdec.models.placement import Placement
from specdec.models.shapes import SHAPES
from specdec.storage import memory


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/job/memory.max": "max",
                "pod/job/memory.current": "10",
                "pod/memory.max": "1000",
                "pod/memory.current": "700",
                "pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
            },
        ),
        (
            "5:cpu:/other\n4:memory:/hidden/by/the/container\n0::/",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.usage_in_bytes": "700",
                "memory/memory.stat": "total_active_file 50\ntotal_inactive_file 150\n",
            },
        ),
    ],
)
def test_limits_of_enclosing_groups_count_but_cached_files_do_not(tmp_path, membership, files):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory.cgroup_headroom(tmp_path / "cgroup", tmp_path)) == [500]


def test_a_system_without_control_groups_has_no_limit(tmp_path):
    assert list(memory.cgroup_headroom(tmp_path / "absent", tmp_path)) == []


def test_a_refusal_on_a_gpu_names_the_setting_that_holds_memory_back(monkeypatch):
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 60 * 10**9})
    # Only this module sees the GPU, so the shapes can still be placed.
    seen = SimpleNamespace(local_devices=lambda: [gpu], default_backend=lambda: "gpu")
    monkeypatch.setattr(memory, "jax", seen)
    stored = [(x, "bfloat16") for x in jax.tree.leaves(declare_parameters(SHAPES["llama-3-70b"]))]

    def fit(on_host, host_gigabytes=1000):
        monkeypatch.setattr(memory, "_host_bytes", lambda: host_gigabytes * 10**9)
        memory.check_fit(
            "it", stored, Placement.choose("bfloat16", None, False, None, False, on_host)
        )

    with pytest.raises(SpecdecError, match=r"141\.11 GB.*offload=True.*XLA_CLIENT_MEM_FRACTION"):
        fit(False)
    with pytest.raises(SpecdecError, match=r"136\.90 GB of the host's memory, and 100\.00 GB"):
        fit(True, 100)
    with pytest.raises(SpecdecError, match=r"at most 64 GiB.*XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"):
        fit(True)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "128")
    fit(True)
