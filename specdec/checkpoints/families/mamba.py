"""Mamba (arXiv 2312.00752), in the layout of transformers."""

import dataclasses
from collections.abc import Callable

import numpy as np

from specdec.checkpoints.blueprint import Blueprint, Recipe
from specdec.checkpoints.families.common import SILU, read_depth
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.naming import Naming, TransformerBlueprint, interleave
from specdec.models import MambaConfig


def _transposed(recipe: Recipe, *middle: int) -> Recipe:
    """For a parameter `[rows, channels]` that is stored as `[channels, *middle, rows]`."""
    rows, channels = recipe.parameter.shape
    sources = dict.fromkeys(recipe.sources, (channels, *middle, rows))
    return Recipe(recipe.parameter, sources, lambda stored: stored.reshape(channels, rows).T)


def _gates_interleaved(recipe: Recipe) -> Recipe:
    return dataclasses.replace(
        recipe, combine=lambda both: interleave(np.split(both, 2), len(both) // 2)
    )


_CONVERTERS: dict[str, Callable[[Recipe], Recipe]] = {
    "log_rates.weight": _transposed,
    "conv.weight": lambda recipe: _transposed(recipe, 1),
    "expand.weight": _gates_interleaved,
    "expand.bias": _gates_interleaved,
}
STATE_SPACE = {
    "expand": "in_proj",
    "conv": "conv1d",
    "select": "x_proj",
    "step": "dt_proj",
    "log_rates": "A_log",
    "skip": "D",
    "contract": "out_proj",
    "step_norm": "dt_layernorm",
    "write_norm": "b_layernorm",
    "read_norm": "c_layernorm",
}

MAMBA = Naming(
    prefix="backbone.",
    modules={
        **{ours: f"layers.{{}}.mixer.{theirs}" for ours, theirs in STATE_SPACE.items()},
        "embedding": "embeddings",
        "mixer_norm": "layers.{}.norm",
        "final_norm": "norm_f",
        "head": "lm_head",
    },
    bare=("log_rates", "skip"),
    converters=_CONVERTERS,
)


def read(fields: Fields) -> Blueprint:
    # These concern initialisation, or choose between kernels with the same result.
    fields.ignore("time_step_scale", "rescale_prenorm_residual", "residual_in_fp32")
    fields.ignore("fused_add_norm", "rms_norm")
    width = fields.size("hidden_size")
    config = MambaConfig(
        vocab_size=fields.size("vocab_size"),
        width=width,
        layers=read_depth(fields),
        max_context=2**30,
        tied_head=fields.flag("tie_word_embeddings", True),
        activation=fields.choice("hidden_act", SILU, "silu"),
        norm_eps=fields.number("layer_norm_epsilon", 1e-5),
        inner_width=fields.size("intermediate_size", fields.size("expand", 2) * width),
        state_size=fields.size("state_size", 16),
        conv_size=fields.size("conv_kernel", 4),
        step_rank=read_step_rank(fields, "time_step_rank"),
        conv_bias=fields.flag("use_conv_bias", True),
        mixer_bias=fields.flag("use_bias", False),
    )
    return TransformerBlueprint(config, MAMBA)


def read_step_rank(fields: Fields, name: str) -> int:
    is_auto = fields.get(name, "auto") == "auto"
    return -(-fields.size("hidden_size") // 16) if is_auto else fields.size(name)
