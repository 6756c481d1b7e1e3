"""LoRA on a mixture's experts, which peft adapts as two stacks through `target_parameters`."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from specdec.checkpoints.blueprint import Recipe
from specdec.checkpoints.families.gpt_oss import transposed
from specdec.checkpoints.families.naming import Naming
from specdec.checkpoints.tensors import ComputedTensor, StoredTensor
from specdec.errors import SpecdecError
from specdec.ops.grids import GROUP
from specdec.ops.packing import decode_mxfp4

_MODULES = {"gate_up_proj": "experts_up", "down_proj": "experts_down"}
"""In the order in which peft wraps them, the innermost first."""
STACKS = tuple(f".experts.{name}" for name in _MODULES)
_WRAPPED = re.compile(r"(.+?)((?:\.base_layer)*)(\.lora_[AB]\.weight)")


def parameter_names(names: Collection[str], targets: Sequence[str]) -> dict[str, str]:
    """Names each factor after its parameter, which peft shows only by the depth of its wrapper."""
    renamed = {}
    for found in filter(None, map(_WRAPPED.fullmatch, names)):
        owned = (
            f"{found[1]}.{x}" for x in (_MODULES if found[1].endswith("experts") else ["weight"])
        )
        adapted = [key for key in owned if any(f".{key}".endswith(f".{x}") for x in targets)]
        if (depth := found[2].count(".")) < len(adapted):
            renamed[found[0]] = adapted[-1 - depth] + found[3]
        elif depth:
            raise SpecdecError(
                f"It adapts a parameter of {found[1]!r:.100} that is not a matrix. Merge the "
                "adapter with peft's `merge_and_unload`, and load the saved model."
            )
    return renamed


@dataclasses.dataclass(frozen=True)
class Update:
    """The factors of one stack: A is `[experts * rank, inputs]`, B `[outputs, rank * experts]`."""

    name: str
    factors: dict[str, StoredTensor]
    scale: Callable[[int], float]
    """Takes the rank."""
    is_old: bool
    """Whether A belongs to the stack's rows and B to its columns, whichever are the inputs."""
    kept_type: Callable[[StoredTensor], str]

    def of_experts(self, shape: tuple[int, ...], inputs_first: bool) -> Callable[[int], np.ndarray]:
        """What is added to each expert's matrix, in a stack of that shape."""
        count, flips = shape[0], inputs_first or self.is_old
        outputs, inputs = shape[:0:-1] if flips else shape[1:]
        found = {part: tensor.shape for part, tensor in self.factors.items()}
        rank = (found.get("A") or (0,))[0] // count
        if not rank or found != {"A": (rank * count, inputs), "B": (outputs, rank * count)}:
            raise SpecdecError(
                f"Its factors {found} do not fit {self.name!r:.100}, whose shape is {shape}. "
                "Check that the adapter is complete and made for that model."
            )

        def change(expert: int) -> np.ndarray:
            first = self.factors["A"].view()[expert * rank : (expert + 1) * rank]
            second = self.factors["B"].view()[:, expert::count]
            product = self.scale(rank) * second.astype(np.float32) @ first.astype(np.float32)
            return product.T if flips else product

        return change


@dataclasses.dataclass(frozen=True)
class _Stack(StoredTensor):
    matrix: Callable[[int], np.ndarray]

    def at(self, index: int) -> StoredTensor:
        compute = functools.partial(self.matrix, index)
        return ComputedTensor(self.path, self.offset, self.dtype, self.shape[1:], compute)


def merge(update: Update, tensors: dict[str, StoredTensor], naming: Naming) -> Naming:
    """Adapts the experts in `tensors`, however they are stored. Returns the naming to read them."""
    name, module = update.name, _MODULES[update.name.rpartition(".")[2]]
    role = f"{module}.weight"
    if name in tensors:
        stack = tensors[name]
        _merge_stack(
            update, tensors, stack, lambda i: stack.at(i).read(), role in naming.converters
        )
    elif f"{name}_blocks" in tensors and f"{name}_scales" in tensors:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        parts = [dataclasses.replace(each, dtype="uint8") for each in (blocks, scales)]
        count, outputs, groups = scales.shape
        stack = dataclasses.replace(blocks, shape=(count, groups * GROUP, outputs))
        _merge_stack(
            update, tensors, stack, lambda i: decode_mxfp4(*(x.at(i).read() for x in parts)).T, True
        )

        # MXFP4 would round the change away, so the adapted layers alone become floats.
        def convert(recipe: Recipe) -> Recipe:
            return (transposed if name in recipe.sources else naming.converters[role])(recipe)

        return dataclasses.replace(naming, converters={**naming.converters, role: convert})
    else:
        _merge_apart(update, tensors, naming.modules.get(module, "").split())
    return naming


def _merge_stack(
    update: Update,
    tensors: dict[str, StoredTensor],
    stack: StoredTensor,
    read: Callable[[int], np.ndarray],
    inputs_first: bool,
) -> None:
    change, dtype = update.of_experts(stack.shape, inputs_first), update.kept_type(stack)
    tensors[update.name] = _Stack(
        stack.path, stack.offset, dtype, stack.shape, lambda i: change(i) + read(i)
    )


def _merge_apart(update: Update, tensors: dict[str, StoredTensor], patterns: list[str]) -> None:
    """Each expert has tensors of its own, whose rows the stack has one after the other."""
    layer, experts = re.findall(r"\d+", update.name)[0], list[list[str]]()
    while patterns and all(x.count("{}") == 2 for x in patterns):
        names = [f"{pattern.format(layer, len(experts))}.weight" for pattern in patterns]
        if not all(name in tensors for name in names):
            break
        experts.append(names)
    if not experts:
        raise SpecdecError(f"It adapts {update.name!r:.100}, which the base model lacks.")
    rows, inputs = tensors[experts[0][0]].shape
    change = update.of_experts((len(experts), len(patterns) * rows, inputs), False)

    def merged(weight: StoredTensor, expert: int, part: int) -> np.ndarray:
        return change(expert)[part * rows : (part + 1) * rows] + weight.read()

    for expert, names in enumerate(experts):
        for part, name in enumerate(names):
            old = tensors[name]
            compute, dtype = functools.partial(merged, old, expert, part), update.kept_type(old)
            tensors[name] = ComputedTensor(old.path, old.offset, dtype, old.shape, compute)
