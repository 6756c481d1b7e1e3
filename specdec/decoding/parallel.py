"""`loop.run`, `start` and `advance` on a mesh, and inside a caller's own `shard_map`.

Without a `model` axis, each shard of `data` runs a loop of its own, and nothing is exchanged.

With one, XLA's partitioner adds collectives as it sees fit, and some of them make every device of
the mesh meet. One of those in any loop or branch, a plug-in's too, would hang as soon as two shards
took different paths. So there the partitioner gets the whole batch, and all devices take one path.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specdec.decoding import loop
from specdec.decoding.loop import Decoded, Decoder, LoopState, Request
from specdec.errors import SpecdecError
from specdec.models.sharding import DATA, MODEL, mesh_of
from specdec.ops.native import vary, varying_axes
from specdec.storage import programs

_ROWS, _EVERYWHERE = PartitionSpec(DATA), PartitionSpec()


def run_anywhere(decoder: Decoder, request: Request) -> Decoded:
    """`loop.run`, wherever the arrays lie."""
    around = jax.sharding.get_abstract_mesh()
    if not around.manual_axes:
        return (loop.run if mesh_of(decoder) is None else run)(decoder, request)
    wide = {name for name, size in around.shape.items() if size > 1}
    if wide & set(around.manual_axes) and (left := wide - set(around.manual_axes)):
        raise SpecdecError(
            f"This shard_map leaves the axes {sorted(left)} to XLA, whose collectives can hang "
            "when shards finish at different times. Map over all axes, or load the model with "
            "mesh= and call decode outside shard_map."
        )
    return (_run_unchecked if varying_axes((decoder, request)) else loop.run)(decoder, request)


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
def run(decoder: Decoder, request: Request) -> Decoded:
    """The whole decode as one program. The batch is padded with idle rows to fill the shards."""
    mesh, batch = _mesh(decoder), len(request.budgets)
    idle = -batch % mesh.shape[DATA]
    request = jax.tree.map(lambda x: jnp.pad(x, [(0, idle)] + [(0, 0)] * (x.ndim - 1)), request)
    if in_step(mesh):
        decoded = loop.run(decoder, _by_rows(request, batch + idle, mesh))
    else:
        decoded = _by_shard(loop.run, decoder, request, mesh)
    return jax.tree.map(lambda x: x[:batch], _gathered(decoded, mesh))


@jax.jit
def start(decoder: Decoder, request: Request) -> LoopState:
    """Shards with loops of their own stack their states, since a drafter's need not have rows."""
    mesh, batch = _mesh(decoder), len(request.budgets)
    if in_step(mesh):
        return _by_rows(loop.start(decoder, _by_rows(request, batch, mesh)), batch, mesh)
    return _by_shard(lambda *inputs: _stacked(loop.start(*inputs)), decoder, request, mesh)


@functools.partial(jax.jit, donate_argnames="state")
def advance(decoder: Decoder, state: LoopState, rounds: int) -> tuple[LoopState, Decoded]:
    def advance_shard(shared: tuple[Decoder, int], state: LoopState) -> tuple[LoopState, Decoded]:
        decoder, rounds = shared
        state = decoder.advance(jax.tree.map(lambda x: x[0], state), rounds)
        return _stacked(state), decoder.answers(state)

    mesh = _mesh(decoder)
    if in_step(mesh):
        state = _by_rows(decoder.advance(state, rounds), len(state.finish), mesh)
        decoded = decoder.answers(state)
    else:
        state, decoded = _by_shard(advance_shard, (decoder, rounds), state, mesh)
    return state, _gathered(decoded, mesh)


def step(
    function: Callable[..., Any], shared: Any, request: Request, *states: Any, mesh: Any
) -> Any:
    """Compiles and runs `function(shared, request, *states)`, on a mesh or on one device.

    The first state is donated. The states and the result are laid out like the result of `start`.
    """
    return _step(function, mesh, shared, request, *states)


# Unused weights are kept, so that the result lies where they do.
@programs.jit(static_argnums=(0, 1), donate_argnums=4, keep_unused=True)
def _step(
    function: Callable[..., Any], mesh: Any, shared: Any, request: Request, *states: Any
) -> Any:
    def on_shard(shared: Any, rows: tuple[Request, Any]) -> Any:
        return _stacked(function(shared, rows[0], *jax.tree.map(lambda x: x[0], rows[1])))

    if mesh is None:
        return function(shared, request, *states)
    batch = len(request.budgets)
    if in_step(mesh):
        return _by_rows(function(shared, _by_rows(request, batch, mesh), *states), batch, mesh)
    return _by_shard(on_shard, shared, (request, states), mesh)


def with_finish(state: LoopState, finish: np.ndarray) -> LoopState:
    """Ends the rows that the host has ended, in the state of either `start`."""
    ended = jnp.maximum(state.finish, finish.reshape(state.finish.shape))
    return dataclasses.replace(state, finish=ended)


def _mesh(tree: Any) -> Any:
    mesh = mesh_of(tree)
    assert mesh is not None, "use the functions of `loop` without a mesh"
    return mesh


def in_step(mesh: Any) -> bool:
    """Whether all devices take one path, which they must if layers are split among them."""
    return mesh is not None and mesh.shape[MODEL] > 1


def _by_rows(tree: Any, batch: int, mesh: Any) -> Any:
    """Shards the arrays that seem to have a batch axis. A mistake only costs time."""

    def deal(x: jax.Array) -> jax.Array:
        if x.shape[:1] != (batch,):
            return x
        spec = PartitionSpec(DATA, *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
        return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    return jax.tree.map(deal, tree)


def _by_shard(function: Callable[[Any, Any], Any], shared: Any, rows: Any, mesh: Any) -> Any:
    specs: Any = {"in_specs": (_EVERYWHERE, _ROWS), "out_specs": _ROWS}
    return jax.shard_map(function, mesh=mesh, check_vma=False, **specs)(shared, rows)


def _stacked(state: LoopState) -> LoopState:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], state)


def _gathered(decoded: Decoded, mesh: Any) -> Decoded:
    """Every host gets every answer."""
    return lax.with_sharding_constraint(decoded, NamedSharding(mesh, _EVERYWHERE))


@jax.jit
def _run_unchecked(decoder: Decoder, request: Request) -> Decoded:
    """Under `check_vma`, every loop of every plug-in would have to cast its first carry.

    So the inputs lose their mark as varying, and the results get it back.
    """

    def unmarked(x: jax.Array) -> jax.Array:
        return _unmark().bind(lax.stop_gradient(x)) if varying_axes(x) else x

    decoded = loop.run(*jax.tree.map(unmarked, (decoder, request)))
    axes = varying_axes((decoder, request))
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
