"""What this process's control group allows. It is read before JAX starts, so imports none."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_THREAD_VARIABLES = ("PJRT_NPROC", "NPROC")
"""XLA sizes its pool by the first that is set, and otherwise by the cores, whatever the quota."""


def cgroup_folders(controller: str, membership: Path, mount: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's group and its ancestors, and whether each is of version 1."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own, root = Path(group.lstrip("/")), mount / controller if controllers else mount
            yield from ((root / ancestor, bool(controllers)) for ancestor in (own, *own.parents))


def cpu_quota(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> int | None:
    """How many threads can run all the time without being throttled, if there is a quota."""
    quotas = []
    for folder, is_v1 in cgroup_folders("cpu", membership, mount):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with contextlib.suppress(OSError, ValueError):  # Not visible from here, or "max".
            time, period = map(int, " ".join((folder / x).read_text() for x in files).split())
            if time > 0:
                quotas.append(max(1, time // period))
    return min(quotas, default=None)


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def thread_count() -> int:
    """How many threads should compute at once."""
    asked = (int(text) for name in _THREAD_VARIABLES if (text := os.getenv(name, "")).isdecimal())
    return max(1, min(next(asked, None) or cpu_quota() or 2**31, len(usable_cores())))


def limit_threads() -> None:
    """Tells XLA and the native kernels of a quota, unless the user has chosen a number."""
    is_chosen = any(name in os.environ for name in _THREAD_VARIABLES)
    if not is_chosen and (count := thread_count()) < len(usable_cores()):
        os.environ[_THREAD_VARIABLES[0]] = str(count)
