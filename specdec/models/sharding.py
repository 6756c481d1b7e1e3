"""The mesh, the table that maps logical axes onto it, and what a pass says about placement.

A parameter without axes is replicated. Where a size does not divide among the devices:

- Key-value heads: the queries form smaller groups with copies of their key and value, and zero
  heads fill the rest. With heads of fewer than 32 features, that changes which weights share a
  quantization scale.
- The width of an MLP or an expert is padded with zeros, an expert's to a multiple of 32 a device.
- The embedding table is split by its width, or else replicated.
- A quantized matrix whose shards would cut a group of 32 inputs is replicated.

Every device holds a part of every expert, so all are busy whichever experts are chosen.
"""

import re
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from specdec.errors import SpecdecError
from specdec.ops.platforms import DATA, MODEL

RULES = {"heads": MODEL, "mlp": MODEL, "inner": MODEL, "vocab": MODEL, "table_width": MODEL}
"""A parameter is split along the first of its axes that is listed here and can be cut."""

_T = TypeVar("_T")


def parse_mesh(text: str) -> dict[str, int]:
    """The sizes in a text such as "data=2,model=4". An axis that is left out has size 1."""
    pattern = rf"\s*({DATA}|{MODEL})\s*=\s*([1-9][0-9]{{0,5}})\s*"
    matches = [re.fullmatch(pattern, part) for part in text.split(",")]
    sizes = {match[1]: int(match[2]) for match in matches if match}
    if len(sizes) != len(matches):
        raise SpecdecError(f"A mesh is written like 'data=2,model=4', not {text!r:.60}.")
    return {DATA: 1, MODEL: 1} | sizes


def as_mesh(mesh: Mesh | str) -> Mesh:
    """The user's mesh with both axes, of type Auto, so that plug-ins need no annotations."""
    if isinstance(mesh, str):
        mesh = _from_sizes(parse_mesh(mesh))
    if not isinstance(mesh, Mesh) or mesh.empty or not set(mesh.axis_names) <= {DATA, MODEL}:
        raise SpecdecError(
            "mesh must be a jax.sharding.Mesh with the axes 'data' and 'model', or a text such as "
            f"'data=2,model=4', not {mesh!r:.100}."
        )
    names = (*mesh.axis_names, *(name for name in (DATA, MODEL) if name not in mesh.axis_names))
    devices = mesh.devices.reshape(len(mesh.devices), -1)
    return Mesh(devices, names, axis_types=(AxisType.Auto,) * 2)


def _from_sizes(sizes: dict[str, int]) -> Mesh:
    wanted, devices = sizes[DATA] * sizes[MODEL], jax.devices()
    if wanted > len(devices) or (wanted < len(devices) and jax.process_count() > 1):
        raise SpecdecError(
            f"A mesh of {sizes[DATA]} x {sizes[MODEL]} needs {wanted} devices, and JAX sees "
            f"{len(devices)}. Change the mesh. On a CPU, JAX_NUM_CPU_DEVICES sets their number."
        )
    shape = (sizes[DATA], sizes[MODEL])
    if devices[0].platform == "tpu" and wanted == len(devices):
        return jax.make_mesh(shape, (DATA, MODEL), (AxisType.Auto,) * 2)  # Follows the links.
    # Devices are listed by host, so the busy `model` axis stays within one where it can.
    return Mesh(np.reshape(np.array(devices[:wanted]), shape), (DATA, MODEL))


def mesh_of(tree: Any) -> Mesh | AbstractMesh | None:
    """The `(data, model)` mesh that arrays of `tree` lie on. Under tracing it is abstract."""
    shardings = (
        jax.typeof(leaf).sharding
        if isinstance(leaf, jax.core.Tracer)
        else getattr(leaf, "sharding", None)
        for leaf in jax.tree.leaves(tree)
    )
    meshes = {sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)}
    ours = [mesh for mesh in meshes if set(mesh.auto_axes) == {DATA, MODEL}]
    concrete = [mesh for mesh in ours if isinstance(mesh, Mesh)]
    if len(concrete) > 1:
        raise SpecdecError(
            f"The models lie on different meshes, {dict(concrete[0].shape)} and "
            f"{dict(concrete[1].shape)}. Load them all with the same one."
        )
    return next(iter(concrete or ours), None)


def is_on_tpu(tree: Any) -> bool:
    """Whether a program that takes these arrays is compiled for a TPU."""
    device = jax.typeof(jax.tree.leaves(tree)[0]).sharding.mesh.abstract_device
    return jax.default_backend() == "tpu" if device is None else "TPU" in device.device_kind


def whole(x: jax.Array, mesh: Mesh | AbstractMesh | None = None) -> jax.Array:
    """Gives every device of the `model` axis all of `x`. Its first axis is the batch.

    A constant lies on no mesh yet, so it needs `mesh`.
    """
    mesh = mesh or jax.typeof(x).sharding.mesh
    if MODEL not in mesh.auto_axes or mesh.shape[MODEL] == 1:
        return x
    rows = DATA if DATA in mesh.auto_axes and len(x) % mesh.shape[DATA] == 0 else None
    # First as the weights leave it. Otherwise XLA gathers those, to compute all of `x` everywhere.
    for rest in (PartitionSpec.UNCONSTRAINED, None):
        spec = PartitionSpec(rows, *[rest] * (x.ndim - 1))
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
    return x


def fetch(params: _T, hidden: jax.Array) -> tuple[_T, jax.Array]:
    """Brings a layer's weights from host memory, if they lie there, once its input is ready."""
    spaces = {jax.typeof(leaf).memory_space for leaf in jax.tree.leaves(params)}
    if jax.memory.Space.Host not in spaces:
        return params, hidden
    # Without the barrier, XLA may fetch every layer at once, or before the loop.
    params, hidden = lax.optimization_barrier((params, hidden))
    return jax.device_put(params, jax.memory.Space.Device), hidden
