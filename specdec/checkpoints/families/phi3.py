"""Phi-3 and Phi-4: a Llama whose matrices are stored fused."""

import dataclasses
from typing import Any

import numpy as np

from specdec.checkpoints.blueprint import Blueprint, Recipe
from specdec.checkpoints.families.common import ACTIVATIONS, blueprint, read_sizes, read_window
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gguf_names import MODULES, GgufNames
from specdec.checkpoints.families.llama import LLAMA
from specdec.checkpoints.families.naming import interleave
from specdec.checkpoints.families.rope import read_rope, rope_section


def _regroup(recipe: Recipe, shares: list[int]) -> Recipe:
    """For a tensor that holds its parts one after another, where they must take turns."""
    axis: Any = recipe.parameter.axes[0]
    cuts = np.cumsum(shares[:-1]) * recipe.parameter.shape[0] // sum(shares)
    return dataclasses.replace(
        recipe, combine=lambda rows: interleave(np.split(rows, cuts), axis.units)
    )


def _regroup_qkv(recipe: Recipe) -> Recipe:
    heads: Any = recipe.parameter.axes[0]
    return _regroup(recipe, [heads.queries, 1, 1])


_NAMING = dataclasses.replace(
    LLAMA,
    modules={
        **LLAMA.modules,
        "qkv": "layers.{}.self_attn.qkv_proj",
        "up": "layers.{}.mlp.gate_up_proj",
    },
    converters={"qkv.weight": _regroup_qkv, "up.weight": lambda recipe: _regroup(recipe, [1, 1])},
)


def read(fields: Fields) -> Blueprint:
    fields.ignore("full_attn_mod")  # Phi-4-mini sets it, and nothing reads it.
    fields.fill(original_max_position_embeddings=4096, sliding_window=None)
    theta = fields.number("rope_theta", 1e4)
    return blueprint(
        _NAMING,
        read_sizes(fields, context=4096),
        tied_head=fields.flag("tie_word_embeddings", False),
        rope=read_rope(fields, rope_section(fields), theta, fraction=1.0),
        windows=(read_window(fields),),
        activation=fields.choice("hidden_act", ACTIVATIONS, "silu"),
        norm_eps=fields.number("rms_norm_eps", 1e-5),
    )


GGUF = GgufNames(
    "phi3",
    lambda fields: {
        "sliding_window": fields.get("attention.sliding_window") or None,
        "original_max_position_embeddings": fields.get("rope.scaling.original_context_length"),
    },
    MODULES | {"qkv": "blk.{}.attn_qkv", "up": "blk.{}.ffn_up"},
)
