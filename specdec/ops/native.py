"""Finds the kernel library, registers it with XLA and calls into it."""

import ctypes
import functools
import os
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import lax

from specdec.errors import SpecdecError

LIBRARY_PATH = Path(__file__).parent / "cpu" / "libspecdec_kernels.so"
# Covers the handlers' signatures and the panel layout. Equals kInterfaceVersion in cpu/kernels.h.
INTERFACE_VERSION = 12
# Covers only the panel layout, which is all that offloaded weights depend on.
PANEL_VERSION = 2
# Slowest first, in the order of `Isa` in cpu/kernels.h.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")

_HANDLERS = (
    "specdec_linear",
    "specdec_experts",
    "specdec_attention",
    "specdec_keep_path",
    "specdec_reserve",
    "specdec_delta_rule",
    "specdec_commit_delta_rule",
    "specdec_state_space",
    "specdec_commit_state_space",
    "specdec_log_normalizer",
    "specdec_top_k",
    "specdec_smallest_cover",
    "specdec_gumbel",
)
_loading = threading.Lock()


def native_available() -> bool:
    """Whether the native kernels can and should run. Warns once if a CPU has to go without."""
    return _ceiling() != "xla" and jax.default_backend() == "cpu" and _library() is not None


def instruction_set() -> str:
    """What the operations run on: "avx512", "avx2", "portable" or "xla"."""
    return INSTRUCTION_SETS[isa_index()] if native_available() else "xla"


def isa_index() -> int:
    """The best entry of `INSTRUCTION_SETS` that the processor and `SPECDEC_KERNELS` allow."""
    best = library().specdec_best_isa()
    ceiling = _ceiling()
    return min(best, INSTRUCTION_SETS.index(ceiling)) if ceiling in INSTRUCTION_SETS else best


def library() -> ctypes.CDLL:
    """The loaded library, its handlers registered."""
    loaded = _library()
    if loaded is None:
        raise SpecdecError(
            "The native CPU kernels are not available. Pass native=False, or reinstall specdec "
            "with a C++17 compiler on the path."
        )
    return loaded


def call(
    handler: str,
    results: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[jax.Array],
    aliases: Mapping[int, int] | None = None,
    **attributes: Any,
) -> list[jax.Array]:
    """Runs a handler. Inside `shard_map`, the results vary over every axis that an operand does."""
    library()
    axes = varying_axes(operands)
    outputs = jax.ffi.ffi_call(
        handler, results, vmap_method="sequential", input_output_aliases=dict(aliases or {})
    )(*(vary(operand, axes) for operand in operands), **attributes)
    return [vary(output, axes) for output in outputs]


def vary(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """Marks `x` as varying over the manual mesh axes `axes`."""
    missing = axes and axes - varying_axes(x)
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def varying_axes(tree: Any) -> frozenset[Any]:
    """The manual mesh axes over which any array of `tree` varies."""
    traced = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer))
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in traced))


def _ceiling() -> str:
    choice = os.environ.get("SPECDEC_KERNELS", "").strip().lower()
    if choice not in ("", "xla", *INSTRUCTION_SETS):
        raise SpecdecError(
            f"SPECDEC_KERNELS is {choice!r:.60}. Unset it, or use avx512, avx2, portable or xla."
        )
    return choice


def _library() -> ctypes.CDLL | None:
    with _loading:
        return _load(LIBRARY_PATH)


@functools.cache
def _load(path: Path) -> ctypes.CDLL | None:
    try:
        loaded = _open(path)
    except (OSError, AttributeError) as problem:
        warnings.warn(
            f"specdec is running on plain XLA, which is several times slower on a CPU: {problem}. "
            "Reinstall specdec with a C++17 compiler on the path, or set SPECDEC_KERNELS=xla to "
            "silence this.",
            RuntimeWarning,
            stacklevel=4,
        )
        return None
    for name in _HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(loaded, name)), platform="cpu")
    return loaded


def _open(path: Path) -> ctypes.CDLL:
    if not path.exists():
        raise OSError("its native kernels were not built")
    loaded = ctypes.CDLL(str(path))
    if loaded.specdec_interface_version() != INTERFACE_VERSION:
        raise OSError("its native kernels were built from another version of the source")
    # Registering a handler that is newer than the runtime would break the whole CPU backend.
    built = loaded.specdec_ffi_major(), loaded.specdec_ffi_minor()
    running = runtime_ffi_version()
    if built[0] != running[0] or built > running:
        raise OSError(f"its native kernels need FFI version {built}, and jaxlib has {running}")
    return loaded


def runtime_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text("utf-8")
    numbers = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    if len(numbers) != 2:
        raise OSError("jaxlib does not state its FFI version")
    return tuple(map(int, numbers))
