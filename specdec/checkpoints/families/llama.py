"""Llama and SmolLM, and the names and settings that their relatives share."""

from typing import Any

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import ACTIVATIONS, blueprint, plain_rope, read_sizes
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gguf_names import GgufNames
from specdec.checkpoints.families.naming import Naming

LLAMA = Naming(
    prefix="model.",
    modules={
        "embedding": "embed_tokens",
        "attention_norm": "layers.{}.input_layernorm",
        "qkv": "layers.{}.self_attn.q_proj layers.{}.self_attn.k_proj layers.{}.self_attn.v_proj",
        "query_norm": "layers.{}.self_attn.q_norm",
        "key_norm": "layers.{}.self_attn.k_norm",
        "out": "layers.{}.self_attn.o_proj",
        "mlp_norm": "layers.{}.post_attention_layernorm",
        "up": "layers.{}.mlp.gate_proj layers.{}.mlp.up_proj",
        "down": "layers.{}.mlp.down_proj",
        "final_norm": "norm",
        "head": "lm_head",
    },
    buffers=r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",
)


def read(fields: Fields) -> Blueprint:
    bias = fields.flag("attention_bias", False)
    settings = llama_like(fields, context=2048)
    mlp_bias = fields.flag("mlp_bias", False)
    return blueprint(LLAMA, settings, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)


def llama_like(
    fields: Fields, theta: float = 1e4, eps: float = 1e-6, **sizes: Any
) -> dict[str, Any]:
    """The settings that all relatives have. The arguments are a family's defaults."""
    return read_sizes(fields, **sizes) | {
        "tied_head": fields.flag("tie_word_embeddings", False),
        "rope": plain_rope(fields, theta),
        "activation": fields.choice("hidden_act", ACTIVATIONS, "silu"),
        "norm_eps": fields.number("rms_norm_eps", eps),
    }


GGUF = GgufNames("llama", pairs_neighbours=True)
"""Mistral's files have this architecture too, and state no window."""
