"""Reads experts that a checkpoint stores in MXFP4."""

import dataclasses

import numpy as np

from specdec.checkpoints.blueprint import Recipe, StackRecipe, Tensors
from specdec.models.parameters import Matrices
from specdec.models.placement import Reader, take
from specdec.ops.grids import GROUP, as_floats
from specdec.ops.packing import decode_mxfp4


def in_mxfp4(recipe: Recipe) -> Recipe:
    """The recipe for the same stacked experts, stored as `NAME_blocks` and `NAME_scales`."""
    ((name, (count, outputs, inputs)),) = recipe.sources.items()
    groups = (count, outputs, inputs // GROUP)
    sources = {f"{name}_blocks": (*groups, GROUP // 2), f"{name}_scales": groups}
    return _Mxfp4Recipe(recipe.parameter, sources, decode_mxfp4, is_stacked=True)


class _Mxfp4Recipe(StackRecipe):
    """Decodes one expert at a time. Storing those values as "mxfp4" again loses nothing."""

    source_types = ("U8",)

    def dtype(self, tensors: Tensors | None) -> str:
        return "mxfp4"

    def make(self, tensors: Tensors) -> Matrices:
        return self._decoded(tensors, 0, np.arange(self.parameter.shape[1]))

    def reader(self, tensors: Tensors) -> Reader:
        def read(axis: int, entries: np.ndarray) -> Matrices:
            if axis < 2:
                return self._decoded(tensors, 0, entries) if axis else self.make(tensors)
            groups, places = np.unique(entries // GROUP, return_inverse=True)
            wider, columns = self._decoded(tensors, 1, groups), places * GROUP + entries % GROUP
            return dataclasses.replace(
                wider, matrix=lambda i: take(as_floats(wider.matrix(i)), 1, columns)
            )

        return read

    def _decoded(self, tensors: Tensors, axis: int, entries: np.ndarray) -> Matrices:
        """Some rows of each expert, or some groups of its inputs."""
        stored = [dataclasses.replace(tensors[name], dtype="uint8") for name in self.sources]

        def matrix(index: int) -> np.ndarray:
            return self.combine(*(take(each.at(index).read(), axis, entries) for each in stored))

        return Matrices(self.parameter.shape[0], matrix, "mxfp4")
