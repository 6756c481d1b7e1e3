"""The fingerprint of the code and the machine, for stored timings and for the keys of caches."""

import functools
import hashlib
import os
import platform
import sys
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from specdec import limits, ops

PACKAGE = Path(__file__).parents[1]
CODE = "specdec code"
_TIMED_CODE = ("contracts", "ops", "models", "decoding", "drafters", "early_exit", "runtime")
_VARIABLES = ("XLA_", "JAX_", "SPECDEC_KERNELS", "SPECDEC_PALLAS", "NPROC", "PJRT_NPROC")
_INSTRUCTION_FIELDS = ("flags", "Features", "CPU implementer", "CPU part")


def environment() -> dict[str, Any]:
    """What decides a timing: versions, devices, and the code that is timed. Results store it."""
    return _host() | {
        CODE: hash_code(_TIMED_CODE)[0][:12],
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "native kernels": ops.native_available() and os.environ.get("SPECDEC_KERNELS", True),
    }


@functools.cache
def compiling_environment() -> str:
    """All outside specdec's code that decides what is compiled. It does not start JAX's backend."""
    instructions = [_first_core().get(name) for name in _INSTRUCTION_FIELDS]
    return repr(
        (
            (_host(), sys.version, np.__version__),
            sorted((name, str(value)) for name, value in jax.config.values.items()),
            sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES)),
            # Where the processor is not listed, another machine could share this home folder.
            (platform.machine(), instructions if any(instructions) else platform.node()),
            limits.thread_count(),
        )
    )


def has_bfloat16() -> bool:
    """Whether the device multiplies bfloat16 faster than float32."""
    return jax.default_backend() != "cpu" or "_bf16" in _first_core().get("flags", "")


@functools.cache
def hash_code(folders: tuple[str, ...]) -> tuple[str, list[Path]]:
    """A digest of the sources and kernels in these folders, or in all, and the files it covers."""
    roots = [PACKAGE / folder for folder in folders] or [PACKAGE]
    files = sorted(x for root in roots for x in root.rglob("*") if x.suffix in (".py", ".so"))
    code = hashlib.sha256()
    for path in files:
        code.update(os.fsencode(path.relative_to(PACKAGE)) + b"\0" + path.read_bytes())
    return code.hexdigest(), files


def _host() -> dict[str, str]:
    return {
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "python": platform.python_version(),
        "processor": f"{os.cpu_count()} x {_first_core().get('model name', platform.machine())}",
    }


@functools.cache
def _first_core() -> dict[str, str]:
    """Linux's description of the processor. Elsewhere it is empty."""
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().partition("\n\n")[0].splitlines() if listing.exists() else []
    return {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
