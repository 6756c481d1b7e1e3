"""Maps the tensors of a transformers checkpoint onto the parameters of `Transformer`."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from specdec.checkpoints.blueprint import Recipe, StackRecipe, Tensors, strip_names
from specdec.checkpoints.tensors import FLOAT_TYPES, StoredTensor
from specdec.contracts import ModelInfo
from specdec.models import Transformer
from specdec.models.config import TransformerConfig, declare_parameters
from specdec.models.parameters import Parameter
from specdec.models.precision import Precision


@dataclasses.dataclass(frozen=True)
class Naming:
    """A family's names for the modules in `declare_parameters`, and its habits of storage."""

    prefix: str
    """What may or may not precede every name."""
    modules: Mapping[str, str]
    """`{}` stands for the layer's number, and a second one for an expert's.

    Several names, apart by spaces, are fused. Experts without a second `{}` are stacked in one
    tensor, gates before values, whose name is complete. So is a name under "module.role"."""
    buffers: str = ""
    """A pattern for saved constants that are not weights."""
    inputs_first: bool = False
    """Matrices are `[inputs, outputs]`."""
    stacked_qkv: bool = False
    """One tensor holds all queries, then all keys, then all values."""
    norm_offset: float = 0.0
    """What to add to a norm's stored weight to get its scale."""
    bare: tuple[str, ...] = ()
    """Modules whose one tensor has no ".weight" after its name."""
    converters: Mapping[str, Callable[[Recipe], Recipe]] = dataclasses.field(default_factory=dict)
    """Amends the recipes, by "module.role", of tensors that are stored in another arrangement."""
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """What some checkpoints have in place of an entry of `modules`."""

    def with_experts(
        self, router: str, experts: str = "layers.{}.mlp.experts", *, stacked: bool = False
    ) -> "Naming":
        """Adds a mixture's modules. Both layouts are read, and `stacked` says which is written."""
        apart = {
            "experts_up": f"{experts}.{{}}.gate_proj {experts}.{{}}.up_proj",
            "experts_down": f"{experts}.{{}}.down_proj",
        }
        together = {"experts_up": f"{experts}.gate_up_proj", "experts_down": f"{experts}.down_proj"}
        usual, other = (together, apart) if stacked else (apart, together)
        modules = {**self.modules, "router": router, **usual}
        return dataclasses.replace(self, modules=modules, aliases={**self.aliases, **other})

    def resolved(self, names: Collection[str]) -> "Naming":
        """With the aliases that a checkpoint with these tensors uses."""

        def is_used(alias: str) -> bool:
            pattern = re.escape(alias.split()[0]).replace(r"\{\}", r"\d+") + r"(\.weight)?"
            return any(map(re.compile(pattern).fullmatch, names))

        used = {module: alias for module, alias in self.aliases.items() if is_used(alias)}
        return dataclasses.replace(self, modules={**self.modules, **used})


@dataclasses.dataclass(frozen=True)
class TransformerBlueprint:
    config: TransformerConfig
    naming: Naming

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def recipes(self, declared: Any = None) -> Any:
        """A head passes its own tree of parameters."""
        return jax.tree.map_with_path(self._recipe, declared or declare_parameters(self.config))

    def adapt(self, tensors: Tensors) -> tuple["TransformerBlueprint", Tensors]:
        found = strip_names(tensors, self.naming.prefix, self.naming.buffers)
        adapted = dataclasses.replace(self, naming=self.naming.resolved(found))
        embedding, head = (f"{self.naming.modules[x]}.weight" for x in ("embedding", "head"))
        if not self.config.tied_head or head not in found:
            return adapted, found
        # A tied table may be saved under either name or both. If the two differ, both count.
        if embedding in found and not _equal(found[embedding], found[head]):
            untied = dataclasses.replace(self.config, tied_head=False)
            return dataclasses.replace(adapted, config=untied), found
        found[embedding] = found.pop(head)
        return adapted, found

    def build(self, params: Any, precision: Precision, info: ModelInfo) -> Transformer:
        return Transformer(params, self.config, precision.native, precision.activations, info)

    def _names(self, path: tuple[Any, ...], expert: int = 0) -> list[str]:
        """The tensors that make up the parameter at `path`, or one expert of it."""
        module, role = path[-2].key, path[-1].key
        layer = path[1].idx if path[0].key == "layers" else None
        if complete := self.naming.modules.get(f"{module}.{role}"):
            return [complete.format(layer)]
        suffix = "" if module in self.naming.bare else f".{role}"
        return [name.format(layer, expert) + suffix for name in self.naming.modules[module].split()]

    def _recipe(self, path: tuple[Any, ...], parameter: Parameter) -> Recipe:
        module, role = path[-2].key, path[-1].key
        make = self._stack_recipe if parameter.kind == "stack" else self._plain_recipe
        convert = self.naming.converters.get(f"{module}.{role}", lambda same: same)
        return convert(make(path, parameter))

    def _stack_recipe(self, path: tuple[Any, ...], parameter: Parameter) -> Recipe:
        count, outputs, inputs = parameter.shape
        axis, names = parameter.axes[1], self._names(path)
        groups = axis.units if axis else outputs
        is_stacked = names == self._names(path, 1)
        if is_stacked:
            sources = {names[0].removesuffix(".weight"): parameter.shape}
        else:
            every = (name for expert in range(count) for name in self._names(path, expert))
            sources = dict.fromkeys(every, (outputs // len(names), inputs))

        def combine(*parts: np.ndarray) -> np.ndarray:
            halves = np.split(parts[0], outputs // groups) if is_stacked else list(parts)
            return interleave(halves, groups)

        return StackRecipe(parameter, sources, combine, moves_rows=True, is_stacked=is_stacked)

    def _plain_recipe(self, path: tuple[Any, ...], parameter: Parameter) -> Recipe:
        module, role = path[-2].key, path[-1].key
        names, config, naming = self._names(path), self.config, self.naming
        outputs, *inputs = parameter.shape

        # Fused tensors take turns: a head's queries, key and value, or a gate and its value.
        axis: Any = parameter.axes[0] if len(names) > 1 else None
        groups = axis.units if axis else 1
        shares = [getattr(axis, "queries", 1)] + [1] * (len(names) - 1)
        rows = [outputs * share // sum(shares) for share in shares]
        flip = naming.inputs_first and parameter.kind == "matrix"
        shapes = [(*inputs, n) if flip else (n, *inputs) for n in rows]

        def combine(*parts: np.ndarray) -> np.ndarray:
            values = interleave([part.T if flip else part for part in parts], groups)
            if module == "qkv" and naming.stacked_qkv:
                return interleave(np.split(values, 3), config.heads)
            if module.endswith("norm") and role == "weight":
                return values.astype(np.float32) + naming.norm_offset
            return values

        moves_rows = parameter.kind != "plain" and not flip
        return Recipe(parameter, dict(zip(names, shapes, strict=True)), combine, moves_rows)


def interleave(parts: list[np.ndarray], groups: int) -> np.ndarray:
    """Cuts each part's rows into `groups` runs, and takes a run from each part in turn."""
    if len(parts) == 1:
        return parts[0]
    inputs = parts[0].shape[1:]
    runs = [part.reshape(groups, -1, *inputs) for part in parts]
    # The parts may be JAX's arrays, which are to stay on their devices.
    return runs[0].__array_namespace__().concatenate(runs, axis=1).reshape(-1, *inputs)


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    comparable = first.dtype == second.dtype and first.dtype in FLOAT_TYPES.values()
    return (
        comparable and first.shape == second.shape and bool((first.read() == second.read()).all())
    )
