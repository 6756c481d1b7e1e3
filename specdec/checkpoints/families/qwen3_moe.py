"""Qwen3-MoE: a Qwen3 with many small experts."""

from typing import Any

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import read_experts, read_window, with_mixtures
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gguf_names import GgufNames, expert_settings
from specdec.checkpoints.families.llama import LLAMA, llama_like
from specdec.checkpoints.families.naming import TransformerBlueprint
from specdec.models import TransformerConfig
from specdec.models.feed_forward import Experts, Mlp

_NAMING = LLAMA.with_experts(router="layers.{}.mlp.gate")


def read(fields: Fields) -> Blueprint:
    fields.ignore("sliding_window", "max_window_layers")
    bias, slides = fields.flag("attention_bias", False), fields.flag("use_sliding_window", False)
    config = TransformerConfig(
        **llama_like(fields, context=32_768, kv_heads=4),
        windows=(read_window(fields) if slides else None,),
        head_norms=True,
        qkv_bias=bias,
        out_bias=bias,
    )
    mixture = Experts(
        Mlp(fields.size("moe_intermediate_size", 768), config.activation),
        *read_experts(fields, count=128, per_token=8),
        renormalize=fields.flag("norm_topk_prob", False),
    )
    step, dense = fields.size("decoder_sparse_step", 1), fields.get("mlp_only_layers", [])
    if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
        raise fields.unsupported("mlp_only_layers", "a list of layer numbers")
    config = with_mixtures(config, mixture, lambda i: i not in dense and (i + 1) % step == 0)
    return TransformerBlueprint(config, _NAMING)


def _from_gguf(fields: Fields) -> dict[str, Any]:
    width = fields.size("expert_feed_forward_length")
    return expert_settings(fields) | {"moe_intermediate_size": width, "norm_topk_prob": True}


GGUF = GgufNames("qwen3_moe", _from_gguf)
