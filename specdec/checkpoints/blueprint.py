"""What the loader needs to know about an architecture, transformer or not."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from specdec.checkpoints.tensors import FLOAT_TYPES, QuantizedTensor, StoredTensor
from specdec.contracts import Model, ModelInfo
from specdec.errors import SpecdecError
from specdec.models.parameters import Matrices, Parameter, SourceType, Values
from specdec.models.placement import Reader, take
from specdec.models.precision import Precision
from specdec.ops.grids import Grid, GridFormat, common_format

Tensors = Mapping[str, StoredTensor]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to make one parameter from the checkpoint's tensors."""

    parameter: Parameter
    sources: Mapping[str, tuple[int, ...]]
    """The tensors' names, and the shapes that they must have."""
    combine: Callable[..., np.ndarray]
    moves_rows: bool = False
    """`combine` only reorders the rows of matrices, so a shard can be read without the rest."""
    source_types: ClassVar[tuple[str, ...]] = tuple(FLOAT_TYPES.values())

    def dtype(self, tensors: Tensors | None) -> SourceType:
        """The type of the values. Without `tensors`, the smallest that they could have."""
        if tensors is None:
            return "bfloat16"
        sources = [tensors[name] for name in self.sources]
        grid = common_format(x.format if isinstance(x, QuantizedTensor) else None for x in sources)
        if grid and self.moves_rows and self.parameter.kind in ("matrix", "table", "stack"):
            return grid
        dtypes = {source.dtype for source in sources}
        return dtypes.pop() if dtypes in ({"bfloat16"}, {"float16"}) else "float32"

    def make(self, tensors: Tensors) -> Values:
        dtype = self.dtype(tensors)
        if isinstance(dtype, GridFormat):
            return self._grid(tensors, dtype)
        parts = (tensors[name].read().astype(dtype, copy=False) for name in self.sources)
        return self.combine(*parts).reshape(self.parameter.shape)

    def reader(self, tensors: Tensors) -> Reader:
        """A function that reads one shard of the parameter."""
        if not self.moves_rows:
            return functools.partial(take, np.asarray(self.make(tensors)))
        if isinstance(dtype := self.dtype(tensors), GridFormat):
            grid = self._grid(tensors, dtype)
            return lambda axis, entries: grid.columns(entries) if axis else grid.rows(entries)
        ends, order = self._order()

        def read(axis: int, entries: np.ndarray) -> np.ndarray:
            rows = order[entries] if axis == 0 else order
            width = len(entries) if axis == 1 else self.parameter.shape[1]
            values = np.empty((len(rows), width), dtype)
            for name, end in zip(self.sources, ends, strict=True):
                source = tensors[name].view()
                here = np.flatnonzero((end - len(source) <= rows) & (rows < end))
                source = take(source, 1, entries) if axis == 1 else source
                values[here] = source[rows[here] - end + len(source)]
            return values

        return read

    def _order(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each source's rows end in a list of all, and the parameter's rows in that list."""
        ends = np.cumsum([shape[0] for shape in self.sources.values()])
        numbers = np.split(np.arange(ends[-1])[:, None], ends[:-1])
        return ends, self.combine(*numbers).ravel()

    def _grid(self, tensors: Tensors, format: GridFormat) -> Grid:
        sources: list[Any] = [tensors[name] for name in self.sources]
        grid, order = Grid.concatenate([x.decode() for x in sources], format), self._order()[1]
        return grid if np.array_equal(order, np.arange(len(grid.levels))) else grid.rows(order)


@dataclasses.dataclass(frozen=True)
class StackRecipe(Recipe):
    """How to make a stack. `combine` and `moves_rows` concern the tensors of one expert."""

    is_stacked: bool = False
    """Each source has a leading axis of experts. Otherwise they are listed expert by expert."""

    def expert(self, index: int) -> Recipe:
        """The recipe for one matrix."""
        count, *shape = self.parameter.shape
        if self.is_stacked:
            sources = {name: whole[1:] for name, whole in self.sources.items()}
        else:
            each = len(self.sources) // count
            sources = dict(list(self.sources.items())[index * each : (index + 1) * each])
        return Recipe(Parameter("matrix", tuple(shape)), sources, self.combine, self.moves_rows)

    def make(self, tensors: Tensors) -> Matrices:
        return self._matrices(tensors, Recipe.make)

    def reader(self, tensors: Tensors) -> Reader:
        def read(axis: int, entries: np.ndarray) -> Matrices:
            if axis == 0:  # The experts are never split, so this asks for everything.
                return self.make(tensors)
            return self._matrices(tensors, lambda one, own: one.reader(own)(axis - 1, entries))

        return read

    def _matrices(self, tensors: Tensors, make: Callable[[Recipe, Tensors], Any]) -> Matrices:
        def matrix(index: int) -> np.ndarray | Grid:
            if not self.is_stacked:
                return make(self.expert(index), tensors)
            return make(
                self.expert(index), {name: tensors[name].at(index) for name in self.sources}
            )

        return Matrices(self.parameter.shape[0], matrix, self.dtype(tensors))


class Blueprint(Protocol):
    """A model that config.json describes, still without weights."""

    @property
    def vocab_size(self) -> int: ...

    def recipes(self) -> Any:
        """The tree of the model's parameters, with a `Recipe` for each."""

    def adapt(self, tensors: Tensors) -> tuple["Blueprint", Tensors]:
        """Settles what only the tensors show, and renames them as the recipes expect."""

    def build(self, params: Any, precision: Precision, info: ModelInfo) -> Model: ...


def strip_names(tensors: Tensors, prefix: str, buffers: str) -> dict[str, StoredTensor]:
    """Removes an optional prefix, and the saved constants whose whole name matches `buffers`."""
    stripped = {}
    for name, tensor in tensors.items():
        short = name.removeprefix(prefix)
        # A name that is there in both spellings stays as it is, and is then refused as unknown.
        if not re.fullmatch(buffers, short):
            stripped[name if short in tensors else short] = tensor
    return stripped


def check_tensors(recipes: Collection[Recipe], tensors: Tensors) -> None:
    """Requires exactly the tensors that the recipes name, with their shapes."""
    types = {name: recipe.source_types for recipe in recipes for name in recipe.sources}
    for name, tensor in tensors.items():
        if tensor.dtype not in types.get(name, Recipe.source_types):
            raise quantized_elsewhere(f"the tensor {name!r:.100} has type {tensor.dtype}")
    wanted = {name: shape for recipe in recipes for name, shape in recipe.sources.items()}
    remedy = "Check that config.json and the weights belong to the same complete model."
    if missing := wanted.keys() - tensors.keys():
        raise SpecdecError(f"The checkpoint lacks {_some(missing)}. {remedy}")
    if unknown := tensors.keys() - wanted.keys():
        raise SpecdecError(f"The architecture has no place for {_some(unknown)}. {remedy}")
    for name, shape in wanted.items():
        if tensors[name].shape != shape:
            raise SpecdecError(
                f"The tensor {name!r} has shape {tensors[name].shape}, but config.json implies "
                f"{shape}. {remedy}"
            )


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Begins any refusal with a sentence that says what could not be done."""
    try:
        yield
    except SpecdecError as error:
        raise SpecdecError(f"{failure} {error}") from None


def quantized_elsewhere(evidence: str) -> SpecdecError:
    return SpecdecError(
        f"The checkpoint was quantized by another tool, in a form that specdec lacks: {evidence}. "
        "Use a model in GGUF, AWQ, GPTQ, FP8 or compressed-tensors, or the original one, with "
        "quantize='int8' or 'int4' to make it smaller."
    )


def _some(names: Collection[str]) -> str:
    shown = ", ".join(f"{name!r:.100}" for name in sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
