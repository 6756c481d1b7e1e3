"""Merges a peft LoRA adapter (Hu et al., arXiv 2106.09685) into its base model's tensors.

A bfloat16 matrix is rounded to bfloat16 again after merging, as peft does, unless the model is
loaded in float32. A quantized matrix that the adapter changes becomes float32, or bfloat16 if it
was MXFP4.
"""

import dataclasses
import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from specdec.checkpoints import expert_adapters
from specdec.checkpoints.blueprint import Blueprint, Tensors, strip_names
from specdec.checkpoints.families.encoder_decoder import EncoderDecoderBlueprint
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.multimodal import text_names
from specdec.checkpoints.families.naming import Naming
from specdec.checkpoints.tensors import (
    ADAPTER_CONFIG,
    FLOAT_TYPES,
    ComputedTensor,
    StoredTensor,
    list_tensors,
)
from specdec.errors import SpecdecError, check_number
from specdec.io.files import read_json

# These steer training, or say what the tensors show anyway.
_WITHOUT_EFFECT = """peft_version auto_mapping inference_mode runtime_config target_modules
exclude_modules layers_to_transform layers_pattern modules_to_save ensure_weight_tying r
rank_pattern bias fan_in_fan_out lora_dropout eva_config megatron_config megatron_core
qalora_group_size merge_weights"""
# The others, such as PiSSA and LoftQ, change the base model's weights before training.
_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_PART = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|magnitude_vector)(?:\.weight)?")


@dataclasses.dataclass(frozen=True)
class Adapter:
    folder: Path
    base: str
    """The hub name or folder of the model that it adapts."""
    base_revision: str | None
    alpha: float
    alpha_patterns: dict[re.Pattern[str], float]
    is_rank_stabilized: bool
    is_dora: bool
    parameters: tuple[str, ...]
    """The ends of the names of weights that were adapted without a module of their own."""
    is_old: bool
    """Whether peft took every stack of experts for `[experts, inputs, outputs]`, as before 0.19."""

    @classmethod
    def from_folder(cls, folder: Path, base: str | None = None) -> "Adapter":
        """`base` takes the place of the model that the adapter names."""
        fields = Fields(read_json(folder / ADAPTER_CONFIG))
        fields.choice("peft_type", {"LORA": None})
        fields.choice("task_type", {"CAUSAL_LM": None}, "CAUSAL_LM")
        if fields.get("init_lora_weights", True) not in _INITIALIZATIONS:
            wanted = "one that leaves the base model as it is (peft can convert the adapter)"
            raise fields.unsupported("init_lora_weights", wanted)
        named = fields.get("base_model_name_or_path"), fields.get("revision")
        base, revision = named if base is None else (base, None)
        if not isinstance(base, str) or not base:
            wanted = "a hub name or a folder, unless the option `base` gives one"
            raise fields.unsupported("base_model_name_or_path", wanted)
        parameters = fields.get("target_parameters", [])
        if not isinstance(parameters, list) or not all(isinstance(x, str) for x in parameters):
            raise fields.unsupported("target_parameters", "a list of names")
        version = [int(x) for x in re.findall(r"\d+", str(fields.get("peft_version", 0)))]
        check_number("lora_alpha", alpha := fields.get("lora_alpha", 8), 0)
        alphas = fields.section("alpha_pattern")
        try:
            patterns = {re.compile(rf"(.*\.)?({k})"): alphas.number(k) for k in alphas.unread()}
        except re.error as error:
            raise fields.unsupported("alpha_pattern", "keyed by regular expressions") from error
        flags = fields.flag("use_rslora", False), fields.flag("use_dora", False)
        adapter = cls(
            folder, base, revision, alpha, patterns, *flags, tuple(parameters), version < [0, 19]
        )
        fields.ignore(*_WITHOUT_EFFECT.split())
        for name, value in fields.unread().items():
            raise SpecdecError(
                f"{name!r:.80} is {value!r:.80}, which specdec does not implement. Merge the "
                "adapter with peft's `merge_and_unload`, and load the saved model."
            )
        return adapter

    def merge(self, blueprint: Any, base: Tensors, *, widen: bool) -> tuple[Blueprint, Tensors]:
        """The adapted model. Merged matrices are float32 if `widen`, and else keep bfloat16."""
        if isinstance(blueprint, EncoderDecoderBlueprint):
            raise SpecdecError(
                f"{self.base} is an encoder-decoder model, for which specdec merges no adapters. "
                "Use peft's `merge_and_unload`, and load the saved model."
            )
        naming, config = blueprint.naming, blueprint.config
        tensors = strip_names(base, naming.prefix, naming.buffers)
        embedding, head = (f"{naming.modules[table]}.weight" for table in ("embedding", "head"))
        # peft adapts the two uses of a tied table apart. If they stay equal, they are tied again.
        if config.tied_head and (table := tensors.get(embedding) or tensors.get(head)):
            tensors = {embedding: table, head: table} | tensors

        own = list_tensors(self.folder, self._names)
        naming = naming.resolved(tensors)
        factors: dict[str, dict[str, StoredTensor]] = {}
        scales = {}
        for name, short in text_names(own).items():
            short = short.removeprefix(naming.prefix)
            if own[name].dtype not in FLOAT_TYPES.values():
                raise SpecdecError(f"Its tensor {name!r:.100} has type {own[name].dtype}.")
            if part := _PART.fullmatch(short):
                is_bare = part[1].endswith((".weight", *expert_adapters.STACKS))
                matrix = _stored_name(part[1] if is_bare else f"{part[1]}.weight", naming)
                factors.setdefault(matrix, {})[part[2].removeprefix("embedding_")] = own[name]
                scales[matrix] = self._alpha(name.rpartition(".lora_")[0])
            else:  # A module that was trained whole, or a bias.
                tensors[_stored_name(short, naming)] = own[name]

        def kept_type(weight: StoredTensor) -> str:
            return "bfloat16" if weight.dtype in ("bfloat16", "U8") and not widen else "float32"

        for name, parts in factors.items():
            if name.endswith(expert_adapters.STACKS):
                scale_of = functools.partial(self._scale, scales[name])
                update = expert_adapters.Update(name, parts, scale_of, self.is_old, kept_type)
                naming = expert_adapters.merge(update, tensors, naming)
                continue
            if name not in tensors:
                raise SpecdecError(f"It adapts {name!r:.100}, which {self.base} lacks.")
            weight = tensors[name]
            is_flipped = name == embedding or (naming.inputs_first and name != head)
            rank = self._rank(name, weight.shape[:: -1 if is_flipped else 1], parts)
            scale, dtype = self._scale(scales[name], rank), kept_type(weight)
            compute = functools.partial(_merge, weight, parts, scale, is_flipped)
            tensors[name] = ComputedTensor(weight.path, weight.offset, dtype, weight.shape, compute)

        if embedding in tensors and tensors[embedding].path.parent == self.folder:
            # Fine-tuning often adds tokens, and peft then saves the longer tables.
            config = dataclasses.replace(config, vocab_size=tensors[embedding].shape[0])
        return dataclasses.replace(blueprint, config=config, naming=naming), tensors

    def _names(self, names: Collection[str]) -> dict[str, str]:
        """Removes what peft's wrappers add to the names."""
        short = {name: name.removeprefix("base_model.model.") for name in names}
        named = expert_adapters.parameter_names(short.values(), self.parameters)
        return {k: named.get(x, x.replace(".base_layer.", ".")) for k, x in short.items()}

    def _scale(self, alpha: float, rank: int) -> float:
        return alpha / (rank**0.5 if self.is_rank_stabilized else rank)

    def _alpha(self, module: str) -> float:
        found = (alpha for key, alpha in self.alpha_patterns.items() if key.fullmatch(module))
        return next(found, self.alpha)

    def _rank(self, name: str, shape: tuple[int, ...], parts: dict[str, StoredTensor]) -> int:
        """Checks that `parts` are all that a matrix of `[outputs, inputs]` needs."""
        found = {part: tensor.shape for part, tensor in parts.items()}
        rank = found.get("A", ())[:1]
        wanted = {"A": (*rank, *shape[1:]), "B": (*shape[:1], *rank)}
        wanted |= {"magnitude_vector": shape[:1]} if self.is_dora else {}
        if len(shape) != 2 or found != wanted or rank == (0,):
            raise SpecdecError(
                f"Its factors {found} do not fit the tensor {name!r:.100} of {self.base}, whose "
                f"shape is {shape}. Check that the adapter is complete and made for that model."
            )
        return rank[0]


def _stored_name(name: str, naming: Naming) -> str:
    """transformers renames Mixtral's router as it loads, so peft saves it under that name."""
    alias = naming.aliases.get("router")
    found = alias and re.fullmatch(alias.replace("{}", r"(\d+)") + r"\.weight", name)
    return f"{naming.modules['router'].format(found[1])}.weight" if found else name


def _merge(
    weight: StoredTensor, parts: dict[str, StoredTensor], scale: float, is_flipped: bool
) -> np.ndarray:
    values = {part: tensor.read().astype(np.float32) for part, tensor in parts.items()}
    merged = (scale * values["B"]) @ values["A"]
    merged += weight.read().T if is_flipped else weight.read()
    if "magnitude_vector" in values:  # DoRA (Liu et al., arXiv 2402.09353).
        merged *= (values["magnitude_vector"] / np.linalg.norm(merged, axis=1))[:, None]
    return merged.T if is_flipped else merged
