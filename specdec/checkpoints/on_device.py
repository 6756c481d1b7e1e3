"""Makes a parameter from JAX arrays without the host: on an accelerator, or under `jax.grad`."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from specdec import ops
from specdec.checkpoints.blueprint import Recipe, StackRecipe, Tensors
from specdec.models.axes import ZERO
from specdec.models.placement import Placement
from specdec.ops.grids import GROUP

_REFITS = 3


def store(recipe: Recipe, tensors: Tensors, placement: Placement) -> Any:
    """What `Placement.store` makes of the same values, in the XLA forms."""
    dtype, parameter = recipe.dtype(tensors), recipe.parameter
    parts: list[Any] = [tensors[name].read() for name in recipe.sources]
    is_traced = any(isinstance(part, jax.core.Tracer) for part in parts)
    if not is_traced:  # They may lie on a trainer's own mesh. Only this parameter is gathered.
        mesh = placement.mesh
        whole = jax.local_devices()[0] if mesh is None else NamedSharding(mesh, PartitionSpec())
        parts = jax.device_put(parts, whole)
        if mesh is None:  # Otherwise JAX keeps the old mesh in their types.
            parts = [part.addressable_data(0) for part in parts]
    values = _combined(recipe, [jnp.asarray(part, str(dtype)) for part in parts])
    axis, cuts = placement.cut(parameter, dtype)
    if not np.array_equal(cuts.ravel(), np.arange(parameter.shape[axis])):
        entries = np.where(cuts == ZERO, parameter.shape[axis], cuts).ravel()
        values = jnp.take(values, entries, axis, mode="fill", fill_value=0)
    form = placement.abstract(parameter, dtype)
    shapes, structure = jax.tree.flatten(form)
    if isinstance(form, ops.Quantized):
        leaves = _quantized(values, form.format)
    else:
        is_upright = parameter.kind == "plain" or isinstance(form, ops.Table)
        # A copy, since the caller may donate its own array to the next training step.
        leaves = [jnp.array(values if is_upright else values.mT, shapes[0].dtype, copy=True)]
    if not is_traced:  # Waiting keeps the temporary copies to those of one parameter.
        leaves = jax.block_until_ready(jax.device_put(leaves, [x.sharding for x in shapes]))
    return jax.tree.unflatten(structure, leaves)


def _combined(recipe: Recipe, parts: list[Any]) -> jax.Array:
    combine: Any = recipe.combine
    if isinstance(recipe, StackRecipe):
        combine, each = jax.vmap(combine), len(parts) // recipe.parameter.shape[0]
        parts = parts if recipe.is_stacked else [jnp.stack(parts[i::each]) for i in range(each)]
    return combine(*parts).reshape(recipe.parameter.shape)


@jax.jit(static_argnums=1)
def _quantized(values: jax.Array, format: str) -> list[jax.Array]:
    """The leaves of `ops.Quantized`, rounded as ops/packing.py rounds them on the host."""
    if values.ndim == 3:
        return lax.map(lambda matrix: _quantized(matrix, format), values)
    own = ops.FORMATS[format]
    inputs = jnp.pad(values.T.astype(jnp.float32), ((0, -values.shape[1] % GROUP), (0, 0)))
    rounding = _affine if own.is_stepped else _to_peak
    levels, *factors = rounding(inputs.reshape(-1, GROUP, len(values)), own.bits)
    levels = levels.reshape(inputs.shape).astype(jnp.int16 if own.bits == 16 else jnp.int8)
    return [levels[::2] | levels[1::2] << 4 if own.bits <= 4 else levels, *factors]


def _to_peak(groups: jax.Array, bits: int) -> tuple[jax.Array, ...]:
    peak = 2 ** (bits - 1) - 1
    scales = _divided(jnp.abs(groups).max(1), peak)
    return _levels(groups, scales, -peak, peak), scales


def _affine(groups: jax.Array, bits: int) -> tuple[jax.Array, ...]:
    top, offsets, mean = 2**bits - 1, groups.min(1), _sum(groups) / GROUP
    scales = _divided(groups.max(1) - offsets, top)
    for _ in range(_REFITS):
        levels = _levels(groups - offsets[:, None], scales, 0, top)
        middle = levels.mean(1)
        levels -= middle[:, None]
        scales = _divided(_sum(levels * groups), jnp.maximum((levels * levels).sum(1), 0.5))
        offsets = mean - scales * middle
    # Unlike a cast there and back, which XLA may skip.
    scales, offsets = (lax.reduce_precision(x, 8, 7) for x in (scales, offsets))
    levels = _levels(groups - offsets[:, None], scales, 0, top)
    return levels, scales.astype(jnp.bfloat16), offsets.astype(jnp.bfloat16)


def _levels(groups: jax.Array, scales: jax.Array, low: int, high: int) -> jax.Array:
    return jnp.rint(_divided(groups, jnp.where(scales == 0, 1, scales)[:, None])).clip(low, high)


def _sum(groups: jax.Array) -> jax.Array:
    """In NumPy's order."""
    return functools.reduce(operator.add, jnp.unstack(groups, axis=1))


def _divided(values: jax.Array, by: Any) -> jax.Array:
    """XLA would multiply by the reciprocal, which rounds differently."""
    return values / lax.optimization_barrier(jnp.broadcast_to(jnp.float32(by), values.shape))
