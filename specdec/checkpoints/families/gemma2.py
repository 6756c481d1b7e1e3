"""Gemma 2, and the names and settings that later Gemmas share."""

import dataclasses
from typing import Any

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import (
    ACTIVATIONS,
    blueprint,
    plain_rope,
    read_cap,
    read_sizes,
    read_window,
    read_windows,
)
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.llama import LLAMA
from specdec.models import Rope

GEMMA = dataclasses.replace(
    LLAMA,
    modules={
        **LLAMA.modules,
        "out_norm": "layers.{}.post_attention_layernorm",
        "mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "down_norm": "layers.{}.post_feedforward_layernorm",
    },
    norm_offset=1.0,
)


def read(fields: Fields) -> Blueprint:
    return blueprint(
        GEMMA,
        gemma_like(fields, context=8192, period=2),
        attention_cap=read_cap(fields, "attn_logit_softcapping", 50.0),
        logit_cap=read_cap(fields, "final_logit_softcapping", 30.0),
    )


def gemma_like(
    fields: Fields, context: int, period: int, rope: Rope | None = None
) -> dict[str, Any]:
    """Every layer has a window, but for the last of each `period`."""
    fields.ignore("hidden_act", "sliding_window_size")  # Older names that nothing reads.
    bias = fields.flag("attention_bias", False)
    return read_sizes(fields, context, kv_heads=4, head_dim=256) | {
        "tied_head": fields.flag("tie_word_embeddings", True),
        "embedding_scale": fields.size("hidden_size") ** 0.5,
        "rope": rope or plain_rope(fields),
        "windows": read_windows(fields, read_window(fields), lambda i: (i + 1) % period > 0),
        "attention_scale": fields.number("query_pre_attn_scalar", 256) ** -0.5,
        "activation": fields.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        "norm_eps": fields.number("rms_norm_eps", 1e-6),
        "output_norms": True,
        "qkv_bias": bias,
        "out_bias": bias,
    }
