import pytest

from specdec.io import memory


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
