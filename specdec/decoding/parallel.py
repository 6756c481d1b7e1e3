"""`loop.run`, `start` and `advance` on a mesh, and inside a caller's own `shard_map`.

Each shard of the `data` axis runs a loop of its own on its rows, so shards neither talk nor wait
for each other. Within a shard, XLA splits the passes over the `model` axis, as the weights lie.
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
from specdec.models.sharding import DATA, mesh_of
from specdec.ops.native import vary, varying_axes

_ROWS, _EVERYWHERE = PartitionSpec(DATA), PartitionSpec()


def run_anywhere(decoder: Decoder, request: Request) -> Decoded:
    """`loop.run`, wherever the arrays lie."""
    if axes := varying_axes((decoder, request)):
        return _run_unchecked(decoder, request, axes)
    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    return (loop.run if is_manual or mesh_of(decoder) is None else run)(decoder, request)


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
    """The whole decode as one program. Rows that do not fill the shards get idle neighbours."""
    mesh, batch = _mesh(decoder), len(request.budgets)
    idle = -batch % mesh.shape[DATA]
    request = jax.tree.map(lambda x: jnp.pad(x, [(0, idle)] + [(0, 0)] * (x.ndim - 1)), request)
    decoded = _gathered(_by_shard(loop.run, decoder, request), mesh)
    return jax.tree.map(lambda x: x[:batch], decoded)


@jax.jit
def start(decoder: Decoder, request: Request) -> LoopState:
    """Each array of the state gets a leading axis of shards: a drafter's need not have rows."""
    return _by_shard(lambda *inputs: _stacked(loop.start(*inputs)), decoder, request)


@functools.partial(jax.jit, donate_argnames="state")
def advance(decoder: Decoder, state: LoopState, rounds: int) -> tuple[LoopState, Decoded]:
    def advance_shard(shared: tuple[Decoder, int], state: LoopState) -> tuple[LoopState, Decoded]:
        decoder, rounds = shared
        state = decoder.advance(jax.tree.map(lambda x: x[0], state), rounds)
        return _stacked(state), decoder.answers(state)

    state, decoded = _by_shard(advance_shard, (decoder, rounds), state)
    return state, _gathered(decoded, _mesh(decoder))


def with_finish(state: LoopState, finish: np.ndarray) -> LoopState:
    """Ends the rows that the host has ended, in the state of either `start`."""
    ended = jnp.maximum(state.finish, finish.reshape(state.finish.shape))
    return dataclasses.replace(state, finish=ended)


def _mesh(tree: Any) -> Any:
    mesh = mesh_of(tree)
    assert mesh is not None, "use the functions of `loop` without a mesh"
    return mesh


def _by_shard(function: Callable[[Any, Any], Any], shared: Any, rows: Any) -> Any:
    mesh = _mesh(shared)
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(_EVERYWHERE, _ROWS),
        out_specs=_ROWS,
        axis_names={name for name, size in mesh.shape.items() if name == DATA or size == 1},
        check_vma=False,
    )(shared, rows)


def _stacked(state: LoopState) -> LoopState:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], state)


def _gathered(decoded: Decoded, mesh: Any) -> Decoded:
    """Every host gets every answer."""
    return lax.with_sharding_constraint(decoded, NamedSharding(mesh, _EVERYWHERE))


def _run_unchecked(decoder: Decoder, request: Request, axes: frozenset[Any]) -> Decoded:
    """Under `check_vma`, every loop of every plug-in would have to cast its first carry.

    So the check pauses for the decode, whose results are then declared to vary as its inputs do.
    JAX has no public switch for that: since 0.12 it refuses a `shard_map` that adds no axis.
    """
    try:
        from jax._src.config import _check_vma
    except ImportError:
        raise SpecdecError("With this version of JAX, pass check_vma=False to shard_map.") from None
    with _check_vma(False):
        # Any operation now drops the mark, and XLA removes this one.
        inputs = jax.tree.map(lambda x: x[None][0] if varying_axes(x) else x, (decoder, request))
        decoded = loop.run(*inputs)
    return jax.tree.map(lambda x: vary(x, axes), decoded)
