"""The loop on a mesh, and inside a caller's own `shard_map`.

Without a `model` axis, each shard of `data` runs a loop of its own, and nothing is exchanged.

With one, XLA's partitioner adds collectives as it sees fit, and some of them make every device of
the mesh meet. One of those in any loop or branch, a plug-in's too, would hang as soon as two shards
took different paths. So there the partitioner gets the whole batch, and all devices take one path.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specdec.decoding import loop
from specdec.decoding.loop import Decoder
from specdec.decoding.paging import Pools
from specdec.decoding.state import Decoded, Inputs
from specdec.errors import SpecdecError
from specdec.models.sharding import DATA, MODEL, mesh_of
from specdec.ops.native import vary, varying_axes
from specdec.pytrees import Flat
from specdec.storage import programs

_ROWS, _EVERYWHERE = PartitionSpec(DATA), PartitionSpec()


def run_anywhere(decoder: Decoder, inputs: Inputs) -> Decoded:
    """`loop.run`, wherever the arrays lie."""
    around = jax.sharding.get_abstract_mesh()
    if not around.manual_axes:
        return (loop.run if mesh_of(decoder) is None else run)(decoder, inputs)
    wide = {name for name, size in around.shape.items() if size > 1}
    if wide & set(around.manual_axes) and (left := wide - set(around.manual_axes)):
        raise SpecdecError(
            f"This shard_map leaves the axes {sorted(left)} to XLA, whose collectives can hang "
            "when shards finish at different times. Map over all axes, or load the model with "
            "mesh= and call decode outside shard_map."
        )
    return (_run_unchecked if varying_axes((decoder, inputs)) else loop.run)(decoder, inputs)


def shard_index(rows: jax.Array) -> jax.Array | int:
    """Inside a caller's `pmap` or `shard_map`: which part of the whole batch these rows are."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axes and varying_axes(lax.axis_index(axes)):
        axes = tuple(name for name in axes if name in varying_axes(rows))
    else:  # Without `check_vma`, only its name tells that an axis holds the same rows.
        axes = tuple(name for name in axes if name != MODEL)
    return lax.axis_index(axes) if axes else 0


def spread(decoder: Decoder, mesh: Mesh) -> Decoder:
    """Copies the arrays that are not on the mesh yet, such as a draft's, to all of its devices."""

    def copy(leaf: Any) -> Any:
        if np.ndim(leaf) == 0 or mesh_of(leaf) is not None:
            return leaf
        if isinstance(leaf, jax.Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host:
            raise SpecdecError("An offloaded model must be loaded with the others' mesh.")
        values = np.asarray(leaf)
        everywhere = NamedSharding(mesh, _EVERYWHERE)
        return jax.make_array_from_callback(values.shape, everywhere, lambda index: values[index])

    return jax.tree.map(copy, decoder)


@jax.jit
def run(decoder: Decoder, inputs: Inputs) -> Decoded:
    """The whole decode as one program. The batch is padded with idle rows to fill the shards."""
    mesh: Any = mesh_of(decoder)
    batch = len(inputs.budgets)
    idle = -batch % mesh.shape[DATA]
    inputs = jax.tree.map(lambda x: jnp.pad(x, [(0, idle)] + [(0, 0)] * (x.ndim - 1)), inputs)
    if in_step(mesh):
        decoded = loop.run(decoder, _by_rows(inputs, mesh))
    else:
        decoded = _by_shard(loop.run, decoder, inputs, mesh)
    return jax.tree.map(lambda x: x[:batch], _gathered(decoded, mesh))


@programs.jit(
    static_argnums=(0, 1),
    donate_argnums=(3, 4),
    keep_unused=True,  # So that the result lies where the weights do.
    # That pass counts a donated pool twice. For a large one, it would repeat the writes to it.
    compiler_options={"xla_disable_hlo_passes": "rematerialization"},
)
def step(
    function: Callable[..., Any], mesh: Any, common: Any, pools: Pools, state: Any, given: Any
) -> tuple[Pools, Any, Any]:
    """Runs `function(common, pools, state, given)`, on a mesh or on one device.

    Every device gets all of `common`. The rest is dealt out by its first axis, and `pools` and
    `state` are donated. The function returns new ones, and then what every host is to read.
    """

    def on_rows(common: Any, rows: tuple[Any, ...]) -> Any:
        return function(common, *rows)

    common = Flat.opened(common)
    if mesh is None:
        return function(common, pools, state, given)
    if in_step(mesh):
        pools, state, news = function(common, pools, state, _by_rows(given, mesh))
        pools = {number: _by_heads(pool, mesh) for number, pool in pools.items()}
        state = _by_rows(state, mesh)
    else:
        pools, state, news = _by_shard(on_rows, common, (pools, state, given), mesh)
    return pools, state, _gathered(news, mesh)


def in_step(mesh: Any) -> bool:
    """Whether all devices take one path, which they must if layers are split among them."""
    return mesh is not None and mesh.shape[MODEL] > 1


def _by_rows(tree: Any, mesh: Any) -> Any:
    def deal(x: jax.Array) -> jax.Array:
        if len(x) % mesh.shape[DATA]:  # Shared state, of which these devices keep one copy.
            return lax.with_sharding_constraint(x, NamedSharding(mesh, _EVERYWHERE))
        spec = PartitionSpec(DATA, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    return jax.tree.map(deal, tree)


def _by_heads(pool: list[Any], mesh: Any) -> Any:
    spec = PartitionSpec(DATA, MODEL if pool[0].pool.is_split else None)
    return lax.with_sharding_constraint(pool, NamedSharding(mesh, spec))


def _by_shard(function: Callable[[Any, Any], Any], shared: Any, rows: Any, mesh: Any) -> Any:
    specs: Any = {"in_specs": (_EVERYWHERE, _ROWS), "out_specs": _ROWS}
    return jax.shard_map(function, mesh=mesh, check_vma=False, **specs)(shared, rows)


def _gathered(decoded: Any, mesh: Any) -> Any:
    """Every host gets every answer."""
    return lax.with_sharding_constraint(decoded, NamedSharding(mesh, _EVERYWHERE))


@jax.jit
def _run_unchecked(decoder: Decoder, inputs: Inputs) -> Decoded:
    """Under `check_vma`, every loop of every plug-in would have to cast its first carry.

    So the inputs lose their mark as varying, and the results get it back.
    """

    def unmarked(x: jax.Array) -> jax.Array:
        return _unmark().bind(lax.stop_gradient(x)) if varying_axes(x) else x

    decoded = loop.run(*jax.tree.map(unmarked, (decoder, inputs)))
    axes = varying_axes((decoder, inputs))
    return jax.tree.map(lambda x: vary(x, axes), decoded)


@functools.cache
def _unmark() -> Any:
    """An identity whose result does not count as varying. `lax.pcast` only goes the other way."""
    from jax.extend.core import Primitive
    from jax.interpreters import batching, mlir

    primitive = Primitive("specdec_unmark")
    primitive.def_abstract_eval(lambda x: jax.typeof(jax.ShapeDtypeStruct(x.shape, x.dtype)))
    mlir.register_lowering(primitive, lambda _, x: [x])
    batching.defvectorized(primitive)
    return primitive
