"""Where a run's arrays lie: on one device, replicated on all, or split among them."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from specdec.errors import SpecdecError
from specdec.training.settings import Settings


class Placement:
    """A mesh with one axis. With full sharding, XLA gathers each weight when it is needed."""

    def __init__(self, settings: Settings) -> None:
        if settings.sharding == "none" and jax.process_count() > 1:
            raise SpecdecError("Several processes need sharding='data' or sharding='full'.")
        devices = jax.devices()[: 1 if settings.sharding == "none" else None]
        if settings.rows % len(devices):
            raise SpecdecError(
                f"{settings.rows} rows cannot be split among {len(devices)} devices. Make `rows` "
                "a multiple of that."
            )
        self._mesh = Mesh(np.array(devices), ("data",), axis_types=(AxisType.Auto,))
        self._splits_weights = settings.sharding == "full"

    def of_weights(self, tree: Any) -> Any:
        """A sharding for each array: along its longest axis that divides evenly."""

        def sharding(array: Any) -> NamedSharding:
            shape = np.shape(array)
            even = [axis for axis, size in enumerate(shape) if size % self._mesh.size == 0]
            if not (self._splits_weights and even and len(shape) > 1):
                return NamedSharding(self._mesh, PartitionSpec())
            longest = max(even, key=lambda axis: shape[axis])
            return NamedSharding(self._mesh, PartitionSpec(*[None] * longest, "data"))

        return jax.tree.map(sharding, tree)

    def weights(self, tree: Any) -> Any:
        return jax.tree.map(_put, tree, self.of_weights(tree))

    def batches(self, tree: Any) -> Any:
        rows = NamedSharding(self._mesh, PartitionSpec(None, "data"))
        return jax.tree.map(lambda array: _put(array, rows), tree)


def _put(array: Any, sharding: NamedSharding) -> jax.Array:
    """Every process holds the whole array, and hands its devices their parts."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    values = np.asarray(array, jax.dtypes.canonicalize_dtype(np.result_type(array)))
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])
