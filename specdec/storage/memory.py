"""How much memory is left, and whether a model's weights fit into it."""

import ctypes
import os
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import psutil

from specdec.errors import SpecdecError
from specdec.limits import MEMBERSHIP, MOUNT, cgroup_folders
from specdec.models.parameters import Parameter, SourceType
from specdec.models.placement import Placement, device_bytes
from specdec.models.precision import choices

_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -2, -3, -4, -8
_HEAP = 64 << 20

# The limit, the usage, and the prefix of the totals in memory.stat.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("memory.max", "memory.current", "")


def available_bytes() -> int | None:
    """Free memory on the default device, or None if it does not say."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return _host_bytes()
    stats = device.memory_stats() or {}
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None


def trim() -> None:
    """Gives the system back what compiling has freed, which glibc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed() -> None:
    """Stops glibc from giving back a training step's scratch memory, only to fault it in again.

    It must come before JAX starts its threads, and holds for the whole process.
    """
    _tune_glibc({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0, _ARENA_MAX: 1})


def keep_scratch() -> None:
    """The same for a round's, up to a thread's heap. Larger arrays still go back when freed."""
    _tune_glibc(dict.fromkeys((_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD), _HEAP))


def _tune_glibc(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in settings.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def advice() -> str:
    """The sentence that ends a refusal, where JAX holds back some of the device's memory."""
    if jax.local_devices()[0].platform != "gpu":
        return ""
    return " By default JAX takes 75% of a GPU's memory, which XLA_CLIENT_MEM_FRACTION can raise."


def check_fit(
    name: str, stored: Sequence[tuple[Parameter, SourceType]], placement: Placement
) -> None:
    """Refuses parameters of these source types, unless there is room for them in `placement`."""
    precision, available = placement.precision, available_bytes()
    if placement.is_default or jax.default_backend() == "cpu":  # CPU devices share one memory.
        needed = sum(precision.nbytes(*each) for each in stored)
    else:
        shapes = [placement.abstract(*each) for each in stored]
        needed = device_bytes(shapes)
        if placement.on_host:
            devices = 1 if placement.mesh is None else len(placement.mesh.local_devices)
            _check_pinned(name, device_bytes(shapes, on_host=True), devices)
    if available is not None and needed > available:
        smaller = precision.smaller
        raise SpecdecError(
            f"The weights of {name} need at least {needed / 1e9:,.2f} GB of memory, and "
            f"{available / 1e9:,.2f} GB is available. Use "
            + (f"quantize={choices(smaller)}, " if smaller else "")
            + ("" if placement.on_host else "offload=True, ")
            + f"a mesh of more devices or a smaller model.{advice()}"
        )


def _check_pinned(name: str, each: int, devices: int) -> None:
    """Refuses to offload `each` bytes for each of this host's `devices`, unless they would fit."""
    needs = f"The offloaded layers of {name} need"
    if each * devices > (free := _host_bytes()):
        raise SpecdecError(
            f"{needs} {each * devices / 1e9:,.2f} GB of the host's memory, and {free / 1e9:,.2f} "
            "GB is available. Quantize them, or use a smaller model."
        )
    setting = os.getenv(_PINNED_LIMIT, "").strip()
    limit = int(setting) if setting.isdecimal() else 64
    if jax.local_devices()[0].platform == "gpu" and each > limit * 2**30:
        raise SpecdecError(
            f"{needs} {each / 2**30:,.1f} GiB of pinned host memory, and XLA pins at most {limit} "
            f"GiB for a GPU. Raise that with {_PINNED_LIMIT}."
        )


def _host_bytes() -> int:
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def cgroup_headroom(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> Iterator[int]:
    """The bytes left under each limit of this process's control group and its ancestors."""
    for folder, is_v1 in cgroup_folders("memory", membership, mount):
        limit, usage, prefix = _CGROUP_V1 if is_v1 else _CGROUP_V2
        try:
            left = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except (OSError, ValueError):  # Not visible from this container, or "max".
            continue
        # Cached file pages count as used, but give way.
        yield left + sum(int(stats.get(f"{prefix}{x}active_file", 0)) for x in ("", "in"))
