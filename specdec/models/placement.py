"""Puts parameters where they belong: on one device, across a mesh, or in host memory."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from specdec import ops
from specdec.errors import SpecdecError
from specdec.models.axes import ZERO
from specdec.models.parameters import Matrices, Parameter, SourceType, Values
from specdec.models.precision import Precision
from specdec.models.sharding import MODEL, RULES, as_mesh
from specdec.ops.grids import GROUP, Grid, GridFormat, as_floats, keeps_runs

_HOST = "pinned_host"

Reader = Callable[[int, np.ndarray], Values]
"""Gives some entries along one axis of a parameter, and all of the other axes."""


@dataclasses.dataclass(frozen=True)
class Placement:
    precision: Precision
    mesh: Mesh | None = None
    shards: int = 1
    """How many devices share each parameter."""
    on_host: bool = False
    """Whether the layers' matrices stay in host memory."""

    @classmethod
    def choose(
        cls,
        dtype: Any,
        quantize: str | None,
        native: bool | None,
        mesh: Mesh | str | None,
        replicate: bool,
        on_host: bool,
    ) -> "Placement":
        """Checks the user's settings, and fills in the defaults of these devices."""
        if not isinstance(replicate, bool) or (replicate and mesh is None):
            raise SpecdecError("replicate must be False, or True together with a mesh.")
        mesh = None if mesh is None else as_mesh(mesh)
        shards = 1 if mesh is None or replicate else mesh.shape[MODEL]
        if shards > 1:
            if native is True:
                raise SpecdecError(
                    f"The native kernels cannot split a layer over {shards} devices. Leave "
                    "`native` out, or use only the mesh's 'data' axis."
                )
            native = False if native is None else native
        precision = Precision.choose(dtype, quantize, native)
        precision.warn_if_slow(is_split=mesh is not None and mesh.shape[MODEL] > 1)
        return cls(precision, mesh, shards, on_host)

    @property
    def is_default(self) -> bool:
        """Whether everything simply lies on the default device."""
        return self.mesh is None and not self.on_host

    def store(self, parameter: Parameter, source_dtype: SourceType, read: Reader) -> Any:
        """Reads, converts and sends one shard at a time, and only those of this process."""
        shapes, structure = jax.tree.flatten(self.abstract(parameter, source_dtype))
        axis, cuts = self.cut(parameter, source_dtype)
        is_widened = self._cut_type(parameter, source_dtype) != source_dtype
        pieces: list[list[jax.Array]] = [[] for _ in shapes]
        for shard, devices in self._holders(len(cuts)).items():
            values = _padded(read, axis, cuts[shard])
            weight = self.precision.convert(parameter, _widened(values) if is_widened else values)
            for leaf, found in zip(jax.tree.leaves(weight), pieces, strict=True):
                found += [jax.device_put(leaf, self._on(each, parameter)) for each in devices]
        arrays = [
            jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, found)
            for leaf, found in zip(shapes, pieces, strict=True)
        ]
        return jax.tree.unflatten(structure, arrays)

    def abstract(self, parameter: Parameter, source_dtype: SourceType) -> Any:
        """The shapes and shardings of what `store` returns."""
        axis, cuts = self.cut(parameter, source_dtype)
        shape = (*parameter.shape[:axis], cuts.size, *parameter.shape[axis + 1 :])
        source_dtype = self._cut_type(parameter, source_dtype)
        shapes = self.precision.abstract(dataclasses.replace(parameter, shape=shape), source_dtype)
        # Other weights are stored with their last two axes swapped, inputs first.
        swapped = 2 * len(shape) - 3 - axis
        stored = axis if parameter.kind == "plain" or isinstance(shapes, ops.Table) else swapped
        spec = PartitionSpec(*[None] * stored, MODEL) if len(cuts) > 1 else PartitionSpec()
        mesh = self.mesh
        if mesh is None and self.on_host:
            # JAX tells XLA that an argument lies in host memory only if it has a `NamedSharding`.
            # `mesh_of` looks for other axes, so the programs are still those of one device.
            mesh = Mesh(jax.local_devices()[:1], ("device",), axis_types=(AxisType.Auto,))
        sharding = (
            self._on(jax.local_devices()[0], parameter)
            if mesh is None
            else NamedSharding(mesh, spec, memory_kind=self._memory(parameter))
        )
        return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), shapes)

    def _cut_type(self, parameter: Parameter, source_dtype: SourceType) -> SourceType:
        """A grid becomes floats if the cut, or its padding, parts inputs that share a scale."""
        axis, cuts = self.cut(parameter, source_dtype)
        if not isinstance(source_dtype, GridFormat) or axis < len(parameter.shape) - 1:
            return source_dtype
        return source_dtype if keeps_runs(cuts.ravel(), source_dtype.run) else "float32"

    def cut(self, parameter: Parameter, source_dtype: SourceType) -> tuple[int, np.ndarray]:
        """The axis that is split, and each shard's entries. A replicated array is one shard."""
        for index, axis in enumerate(parameter.axes if self.shards > 1 else ()):
            if axis is None or RULES.get(axis.name) != MODEL:
                continue
            cuts = axis.cut(parameter.shape[index], self.shards)
            if cuts is None:
                continue
            is_inputs = parameter.kind != "plain" and index == len(parameter.shape) - 1
            grouped = is_inputs and (self.precision.quantize or self.precision.keeps(source_dtype))
            if not (grouped and cuts.shape[1] % GROUP):
                return index, cuts
            # Inputs that share a scale must stay together. The copy keeps the axis's padding.
            return index, cuts.reshape(1, -1)
        return 0, np.arange(parameter.shape[0])[None]

    def _holders(self, shards: int) -> dict[int, list[jax.Device]]:
        """This process's devices, by the shard that they hold."""
        if self.mesh is None:
            return {0: jax.local_devices()[:1]}
        holders: dict[int, list[jax.Device]] = {}
        for place, device in np.ndenumerate(self.mesh.devices):
            if device.process_index == jax.process_index():
                shard = place[self.mesh.axis_names.index(MODEL)] % shards
                holders.setdefault(shard, []).append(device)
        return holders

    def _memory(self, parameter: Parameter) -> str | None:
        return _HOST if self.on_host and parameter.kind in ("matrix", "stack") else None

    def _on(self, device: jax.Device, parameter: Parameter) -> Sharding:
        # JAX 0.12 deprecates the class in favour of the function.
        make = getattr(jax.sharding, "make_single_device_sharding", None)
        make = make or jax.sharding.SingleDeviceSharding
        return make(device, memory_kind=self._memory(parameter))


def device_bytes(tree: Any, *, on_host: bool = False) -> int:
    """What one device holds of these arrays or shapes in its own memory, or else in the host's."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
        if (leaf.sharding.memory_kind == _HOST) == on_host
    )


def take(values: np.ndarray, axis: int, entries: np.ndarray) -> np.ndarray:
    """A `Reader` once `values` is bound. A run of entries is a view."""
    is_run = (np.diff(entries) == 1).all()
    index = slice(entries[0], entries[-1] + 1) if is_run else entries
    return values[(slice(None),) * axis + (index,)]


def _widened(values: Values) -> Values:
    if isinstance(values, Matrices):
        return dataclasses.replace(values, source_dtype="float32")
    return as_floats(values)


def _padded(read: Reader, axis: int, entries: np.ndarray) -> Values:
    is_padding = entries == ZERO
    values = read(axis, np.where(is_padding, entries.max(initial=0), entries))

    def cleared(part: np.ndarray | Grid, axis: int) -> np.ndarray | Grid:
        if isinstance(part, Grid) and (axis == 0 or keeps_runs(entries, part.format.run)):
            return part.cleared(axis, is_padding)
        part = as_floats(part).copy()
        part.swapaxes(0, axis)[is_padding] = 0
        return part

    if not is_padding.any():
        return values
    if isinstance(values, Matrices):
        return dataclasses.replace(values, matrix=lambda i: cleared(values.matrix(i), axis - 1))
    return cleared(values, axis)
