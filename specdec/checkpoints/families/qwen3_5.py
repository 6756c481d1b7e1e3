"""Qwen3.5: gated delta-rule layers, with gated attention in every fourth."""

import dataclasses
from typing import Any

import numpy as np

from specdec.checkpoints.blueprint import Blueprint, Recipe
from specdec.checkpoints.families.common import SILU, read_layer_types, read_sizes
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.llama import LLAMA
from specdec.checkpoints.families.naming import TransformerBlueprint, interleave
from specdec.checkpoints.families.rope import read_rope, rope_section
from specdec.models import TransformerConfig
from specdec.models.delta_rule import DeltaRule, hybrid


def with_rows(recipe: Recipe, *rows: int) -> Recipe:
    """States how many rows each of the fused tensors has for one unit of the first axis."""
    axis: Any = recipe.parameter.axes[0]
    shapes = ((axis.units * size, *recipe.parameter.shape[1:]) for size in rows)
    return dataclasses.replace(recipe, sources=dict(zip(recipe.sources, shapes, strict=True)))


def _gated_qkv(recipe: Recipe) -> Recipe:
    heads: Any = recipe.parameter.axes[0]
    size = recipe.parameter.shape[0] // heads.units // (2 * heads.queries + 2)
    return with_rows(recipe, 2 * heads.queries * size, size, size)


def _by_key_head(heads: Any, qkv: np.ndarray, *rest: np.ndarray) -> np.ndarray:
    """`qkv` has all queries, then all keys, then all values."""
    ends = heads.units * np.cumsum(heads.parts[:2])
    return interleave([*np.split(qkv, ends), *rest], heads.units)


def _mix_in(recipe: Recipe) -> Recipe:
    heads: Any = recipe.parameter.axes[0]
    recipe = with_rows(recipe, sum(heads.parts[:3]), *heads.parts[3:])
    return dataclasses.replace(recipe, combine=lambda *parts: _by_key_head(heads, *parts))


def _mix_conv(recipe: Recipe) -> Recipe:
    (taps, channels), heads = recipe.parameter.shape, recipe.parameter.axes[1]
    sources = dict.fromkeys(recipe.sources, (channels, 1, taps))
    return Recipe(recipe.parameter, sources, lambda stored: _by_key_head(heads, stored[:, 0]).T)


LINEAR = "layers.{}.linear_attn"
QWEN3_5 = dataclasses.replace(
    LLAMA,
    modules={
        **LLAMA.modules,
        "mixer_norm": "layers.{}.input_layernorm",
        "mix_in": " ".join(f"{LINEAR}.in_proj_{part}" for part in ("qkv", "z", "b", "a")),
        "mix_conv": f"{LINEAR}.conv1d",
        "decay_rates": f"{LINEAR}.A_log",
        "step_bias": f"{LINEAR}.dt_bias",
        "head_scale": f"{LINEAR}.norm",  # The only norm that is not stored as an offset from 1.
        "mix_out": f"{LINEAR}.out_proj",
    },
    norm_offset=1.0,
    bare=("decay_rates", "step_bias"),
    converters={
        "qkv.weight": _gated_qkv,
        "qkv.bias": _gated_qkv,
        "mix_in.weight": _mix_in,
        "mix_conv.weight": _mix_conv,
    },
)


def read(fields: Fields) -> Blueprint:
    return TransformerBlueprint(read_hybrid(fields, kv_heads=4), QWEN3_5)


def read_hybrid(fields: Fields, kv_heads: int) -> TransformerConfig:
    """The settings that the family shares, with a plain MLP in each layer."""
    rope = rope_section(fields)
    rope.ignore("mrope_section", "mrope_interleaved")  # Only images have positions on three axes.
    if not fields.flag("attn_output_gate", True):
        raise fields.unsupported("attn_output_gate", "true")
    fields.choice("output_gate_type", SILU, "silu")  # That of the delta rule. vLLM knows others.
    bias = fields.flag("attention_bias", False)
    config = TransformerConfig(
        **read_sizes(fields, context=32_768, kv_heads=kv_heads, head_dim=256),
        tied_head=fields.flag("tie_word_embeddings", False),
        rope=read_rope(fields, rope, fields.number("rope_theta", 1e4), fraction=0.25),
        activation=fields.choice("hidden_act", SILU, "silu"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        head_norms=True,
        qkv_bias=bias,
        out_bias=bias,
    )
    mixer = DeltaRule(
        conv_size=fields.size("linear_conv_kernel_dim", 4),
        key_heads=fields.size("linear_num_key_heads", 16),
        value_heads=fields.size("linear_num_value_heads", 32),
        key_size=fields.size("linear_key_head_dim", 128),
        value_size=fields.size("linear_value_head_dim", 128),
    )
    period, layers = fields.size("full_attention_interval", 4), config.layers
    known = ["linear_attention", "full_attention"]
    kinds = read_layer_types(fields, known) or [known[(i + 1) % period == 0] for i in range(layers)]
    return hybrid(config, mixer, [kind == "full_attention" for kind in kinds])
