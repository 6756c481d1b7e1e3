"""Qwen3.5 with experts, and Qwen3-Next, which came before it and differs only in its tensors."""

import dataclasses
from typing import Any

from specdec.checkpoints.blueprint import Blueprint, Recipe
from specdec.checkpoints.families.common import read_experts, with_mixtures
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.naming import TransformerBlueprint
from specdec.checkpoints.families.qwen3_5 import LINEAR, QWEN3_5, read_hybrid, with_rows
from specdec.models import TransformerConfig
from specdec.models.feed_forward import Experts, Mlp


def _grouped_mix_in(recipe: Recipe) -> Recipe:
    """Both tensors go by key head already."""
    heads: Any = recipe.parameter.axes[0]
    return with_rows(recipe, sum(heads.parts[:4]), sum(heads.parts[4:]))


_ROUTER, _SHARED = "layers.{}.mlp.gate", "layers.{}.mlp.shared_expert"
_MODULES = {
    **QWEN3_5.modules,
    "up": f"{_SHARED}.gate_proj {_SHARED}.up_proj",
    "down": f"{_SHARED}.down_proj",
    "shared_gate": f"{_SHARED}_gate",
}
QWEN3_5_MOE = dataclasses.replace(QWEN3_5, modules=_MODULES).with_experts(_ROUTER, stacked=True)
QWEN3_NEXT = dataclasses.replace(
    QWEN3_5,
    modules={**_MODULES, "mix_in": f"{LINEAR}.in_proj_qkvz {LINEAR}.in_proj_ba"},
    converters={**QWEN3_5.converters, "mix_in.weight": _grouped_mix_in},
).with_experts(_ROUTER)


def read(fields: Fields) -> Blueprint:
    return TransformerBlueprint(_read_mixture(fields, 256, 8, renormalize=True), QWEN3_5_MOE)


def read_next(fields: Fields) -> Blueprint:
    if fields.size("decoder_sparse_step", 1) != 1:
        raise fields.unsupported("decoder_sparse_step", "1")
    if fields.get("mlp_only_layers"):
        raise fields.unsupported("mlp_only_layers", "empty")
    renormalize = fields.flag("norm_topk_prob", True)
    return TransformerBlueprint(_read_mixture(fields, 512, 10, renormalize), QWEN3_NEXT)


def _read_mixture(
    fields: Fields, experts: int, per_token: int, renormalize: bool
) -> TransformerConfig:
    shared = Mlp(fields.size("shared_expert_intermediate_size", 512))
    fields.fill(intermediate_size=shared.width)  # No layer has a plain MLP.
    mixture = Experts(
        Mlp(fields.size("moe_intermediate_size", 512)),
        *read_experts(fields, experts, per_token),
        renormalize=renormalize,
        shared=shared,
    )
    return with_mixtures(read_hybrid(fields, kv_heads=2), mixture)
