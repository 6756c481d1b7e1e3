"""Code that takes the form that suits the platform: loops, and the choice of fused kernels.

A CPU runs a loop for free, and gains from every step that it skips. A GPU leaves each `while` to
the host, which waits for the device at every step unless it knows their number. Branches stay on
the device. All forms give the same result.

So on a GPU, verification and log-probabilities take all nodes at once, the filters find their
threshold in unrolled steps, and drafts of up to 64 steps are counted loops whose spare steps the
device skips. A TPU runs loops itself, and takes only the first two of these forms.

The form is chosen while tracing, by JAX's default backend. To export for a GPU from a machine
without one, trace within `tuned(forms="gpu", kernels=False)`. See docs/devices.md.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specdec.errors import SpecdecError

_T = TypeVar("_T")

DATA, MODEL = "data", "model"
"""The axes of a mesh."""
_MOSAIC_FROM = (0, 12, 2)
"""It has no Triton back end."""
_BROKEN_TRITON = (0, 11, 0)
"""It raises on cards such as an A10G or an RTX 3090."""
_MOST_STEPS = 64
"""Beyond this, unrolling takes too long to compile, and skipping steps costs more than waiting."""


class Tuning(NamedTuple):
    """Overrides, to compile for an absent device or to try settings on a real one."""

    forms: str | None = None
    """Take the forms of "cpu", "gpu" or "tpu" on any platform."""
    kernels: bool | str | None = None
    """Whether Pallas kernels run. On a GPU, "triton" or "mosaic" also names their back end."""
    attention_kernel: bool = True
    product_kernel: bool = True
    """Whether each of the two is used, where kernels run."""
    is_absent: bool = False
    """A CPU lowers the kernels for their device. Otherwise it interprets them."""
    steady_sums: bool = True
    """Whether, in 16 bits, a token's sums keep one order in passes of any shape."""


_tuning = jax.make_user_context(Tuning())


def tuning() -> Tuning:
    return _tuning.value


def tuned(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """Changes fields of `Tuning` for this thread. Programs are traced and compiled anew for it."""
    return _tuning(tuning()._replace(**changes))


def platform() -> str:
    """Whose forms are traced. Choosing now, and not when lowering, spares tracing the others."""
    return tuning().forms or jax.default_backend()


def by_platform(cpu: Callable[[], _T], gpu: Callable[[], _T]) -> _T:
    """Calls one of the forms. A TPU takes the GPU's."""
    return cpu() if platform() == "cpu" else gpu()


def precision_for(dtype: Any) -> lax.Precision | None:
    """Accelerators round float32 operands unless they are asked not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def wide_axes(*operands: Any) -> dict[str, int]:
    """The sizes of the mesh axes over which XLA may have split these arrays."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    return {axis: m.shape[axis] for m in meshes for axis in m.auto_axes if m.shape[axis] > 1}


def kernel_backend(*operands: Any) -> str | None:
    """The Pallas back end that can take these arrays, if any. XLA cannot split a kernel."""
    wanted, choice = tuning().kernels, _pallas_choice()
    if platform() == "cpu" or wanted is False or choice == "off" or wide_axes(*operands):
        return None
    if platform() == "tpu":  # Not by default, since a TPU's compiler has never seen them.
        return "tpu" if wanted or choice == "on" else None
    # Both need an Ampere card or a later one. Only NVIDIA's give a number such as "9.0".
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    if not (wanted or (major.isdigit() and int(major) >= 8)):
        return None
    if isinstance(wanted, str):
        return wanted
    if jax.__version_info__ >= _MOSAIC_FROM:
        return "mosaic"
    return None if jax.__version_info__ == _BROKEN_TRITON else "triton"


def _pallas_choice() -> str:
    choice = os.environ.get("SPECDEC_PALLAS", "").strip().lower()
    if choice not in ("", "on", "off"):
        raise SpecdecError(f"SPECDEC_PALLAS is {choice!r:.60}. Unset it, or use on or off.")
    return choice


def bounded_while(
    most: int, go_on: Callable[[_T], Array], step: Callable[[_T], _T], carry: _T, unroll: int = 1
) -> _T:
    """`lax.while_loop`, for a loop that is known to end within `most` steps.

    A GPU's host launches all `most` steps without waiting, and the device skips the spare ones.
    XLA makes no CUDA graph of fewer than five commands, so a small carry needs `unroll`.
    """
    if platform() != "gpu" or most > _MOST_STEPS:
        return lax.while_loop(go_on, step, carry)
    return _counted(most, lambda _, x: go_on(x), lambda _, x: step(x), carry, unroll)


def bounded_for(
    most: int, count: Array, step: Callable[[Array, _T], _T], carry: _T, unroll: int = 1
) -> _T:
    """`lax.fori_loop` from 0, for a traced `count` of at most `most`. See `bounded_while`."""
    if platform() != "gpu" or most > _MOST_STEPS:
        return lax.fori_loop(0, count, step, carry)
    return _counted(most, lambda index, _: index < count, step, carry, unroll)


def static_for(count: int, step: Callable[[Array, _T], _T], carry: _T) -> _T:
    """`lax.fori_loop` from 0, for a static `count` of small steps, which a GPU unrolls."""
    return lax.fori_loop(0, count, step, carry, unroll=_unrolls(count))


def static_scan(step: Callable[[_T, Any], tuple[_T, Any]], carry: _T, xs: Any) -> tuple[_T, Any]:
    """`lax.scan`, for small steps, which a GPU unrolls."""
    return lax.scan(step, carry, xs, unroll=_unrolls(len(jax.tree.leaves(xs)[0])))


def columns(size: int, count: Array, column: Callable[[Array], _T]) -> _T:
    """Stacks `column(i)`, a tree of `[B, ...]` arrays, into `[B, size, ...]`.

    The columns from the traced `count` on are zero. Accelerators compute all columns at once.
    """

    def wanted(index: Array) -> _T:
        return jax.tree.map(lambda x: jnp.where(index < count, x, jnp.zeros_like(x)), column(index))

    def fill(index: Array, found: _T) -> _T:
        return jax.tree.map(lambda old, new: old.at[:, index].set(new), found, column(index))

    if platform() != "cpu":
        return jax.vmap(wanted, out_axes=1)(jnp.arange(size, dtype=jnp.int32))
    column = jax.jit(column)  # One trace gives both the shapes and the loop's body.
    shapes = jax.eval_shape(column, jnp.int32(0))
    zeros = jax.tree.map(lambda x: jnp.zeros((x.shape[0], size, *x.shape[1:]), x.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), count, fill, zeros)


def _counted(
    steps: int, is_wanted: Callable[..., Array], step: Callable[..., _T], carry: _T, unroll: int
) -> _T:
    def step_if_wanted(index: Array, carry: _T) -> _T:
        return lax.cond(is_wanted(index, carry), step, lambda _, same: same, index, carry)

    return lax.fori_loop(0, steps, step_if_wanted, carry, unroll=unroll)


def _unrolls(steps: int) -> bool:
    return platform() == "gpu" and 0 < steps <= _MOST_STEPS
