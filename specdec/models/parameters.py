"""Declaring a model's arrays. Loading, sharding and initialising all follow the declaration."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from specdec.models.axes import Axis
from specdec.ops.grids import Grid, GridFormat

SourceType = str | GridFormat
"""What a checkpoint stores a parameter as: the name of a float type, "mxfp4", or a grid."""


@dataclasses.dataclass(frozen=True)
class Parameter:
    """The declaration of one array. A matrix or table is `[outputs, inputs]` until it is stored.

    A table has a row for each token. A gate is a small matrix that is never quantized, since it
    decides which weights are used. A stack is `[experts, outputs, inputs]`. Plain arrays stay
    float32 at every precision.
    """

    kind: Literal["matrix", "table", "gate", "stack", "plain"]
    shape: tuple[int, ...]
    axes: tuple[Axis | None, ...] = ()
    """Along which axes it may be split over a mesh. With none, every device has a copy."""
    active: float = 1.0
    """The share of it that one token reads."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Matrices:
    """The values of a stack, which are made one matrix at a time to save memory."""

    count: int
    matrix: Callable[[int], np.ndarray | Grid]
    source_dtype: SourceType


Values = np.ndarray | Grid | Matrices

Module = dict[str, Parameter]
"""A "weight", and perhaps a "bias"."""


def module(weight: Parameter, bias: bool = False) -> Module:
    outputs = 2 if weight.kind == "stack" else 1  # A stack's first axis is its experts.
    offsets = Parameter("plain", weight.shape[:outputs], weight.axes[:outputs])
    return {"weight": weight} | ({"bias": offsets} if bias else {})


@dataclasses.dataclass(frozen=True)
class ResidualStream:
    """Declares the modules with which a sublayer reads from the residual stream and adds to it."""

    width: int
    layer_norm: bool = False
    output_norms: bool = False

    def norm(self, size: int | None = None) -> Module:
        return module(Parameter("plain", (size or self.width,)), self.layer_norm)

    def reader(self, outputs: int, axis: Axis | None, bias: bool = False) -> Module:
        return module(Parameter("matrix", (outputs, self.width), (axis, None)), bias)

    def writer(self, name: str, inputs: int, axis: Axis, bias: bool = False) -> dict[str, Module]:
        """The modules that `Weights.add(name, ...)` applies."""
        matrix = module(Parameter("matrix", (self.width, inputs), (None, axis)), bias)
        return {name: matrix} | ({f"{name}_norm": self.norm()} if self.output_norms else {})
