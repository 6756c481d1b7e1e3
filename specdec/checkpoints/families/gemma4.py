"""Gemma 4: two kinds of attention, shared KV caches, per-layer inputs, and experts.

Full-attention layers have larger heads and `proportional` rotary embeddings, and one projection may
make both key and value. In E2B and E4B, the last layers have only queries, and read the cache of
the last earlier layer of their kind. A `View` that skips such an earlier layer still writes its
cache. Skipping "N.mlp" also skips the layer's per-layer input and its output scalar.
`use_bidirectional_attention="all"` is refused.
"""

import dataclasses
from typing import Any

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import (
    ACTIVATIONS,
    MOST_EXPERTS,
    blueprint,
    read_cap,
    read_sizes,
    read_windows,
)
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gemma2 import GEMMA
from specdec.checkpoints.families.gemma4_attention import read_attentions, sharing
from specdec.checkpoints.families.naming import Naming
from specdec.models.compound import MlpBesideExperts, Scaled
from specdec.models.feed_forward import Experts, Mlp
from specdec.models.layer_inputs import LayerInputs, WithLayerInput
from specdec.models.layers import FeedForward, Layer

GEMMA4 = dataclasses.replace(
    GEMMA,
    modules={
        **GEMMA.modules,
        "qk": "layers.{}.self_attn.q_proj layers.{}.self_attn.k_proj",
        "q": "layers.{}.self_attn.q_proj",
        "inputs_table": "embed_tokens_per_layer",
        "inputs_projection": "per_layer_model_projection",
        "inputs_norm": "per_layer_projection_norm",
        "input_gate": "layers.{}.per_layer_input_gate",
        "input_out": "layers.{}.per_layer_projection",
        "input_out_norm": "layers.{}.post_per_layer_input_norm",
        "layer_scale": "layers.{}.layer_scalar",
    },
    norm_offset=0.0,
    bare=("layer_scale", "router_norm", "expert_scales"),
)
_WITH_EXPERTS = dataclasses.replace(
    GEMMA4,
    modules={
        **GEMMA4.modules,
        "down_norm": "layers.{}.post_feedforward_layernorm_1",
        "router_norm": "layers.{}.router.scale",
        "expert_scales": "layers.{}.router.per_expert_scale",
        "experts_norm": "layers.{}.pre_feedforward_layernorm_2",
        "mixture_norm": "layers.{}.post_feedforward_layernorm_2",
        "sum_norm": "layers.{}.post_feedforward_layernorm",
    },
).with_experts("layers.{}.router.proj", "layers.{}.experts", stacked=True)


def read(fields: Fields) -> Blueprint:
    settings = read_settings(fields)
    attentions = read_attentions(fields, settings)
    depth = settings["layers"]
    first_shared = depth - fields.size("num_kv_shared_layers", 0, low=0, high=depth - 1)
    for i in range(first_shared, depth):
        attentions[i] = sharing(attentions[i], attentions[:first_shared])

    inputs = fields.size("hidden_size_per_layer_input", 256, low=0)
    if fields.size("vocab_size_per_layer_input", 262_144, 0) != settings["vocab_size"] and inputs:
        raise fields.unsupported("vocab_size_per_layer_input", "equal to vocab_size")
    is_wide = fields.flag("use_double_wide_mlp", False)
    experts = _read_experts(fields, settings["activation"])

    def feed_forward(layer: int) -> FeedForward:
        width = settings["mlp_width"] * (2 if is_wide and layer >= first_shared else 1)
        mlp = Mlp(width, settings["activation"])
        network: FeedForward = MlpBesideExperts(mlp, experts) if experts else mlp
        if inputs:
            network = WithLayerInput(network, inputs, settings["activation"])
        return Scaled(network)

    return blueprint(
        _without_keys(_WITH_EXPERTS if experts else GEMMA4, range(first_shared, depth)),
        settings,
        stack=tuple(Layer(attention, feed_forward(i)) for i, attention in enumerate(attentions)),
        layer_inputs=LayerInputs(inputs) if inputs else None,
    )


def read_unified(fields: Fields) -> Blueprint:
    """The 12B model's type has the same text model, with other defaults."""
    fields.fill(max_position_embeddings=262_144, sliding_window=1024, hidden_size_per_layer_input=0)
    return read(fields)


def read_settings(fields: Fields) -> dict[str, Any]:
    """The fields of `TransformerConfig` that the layers have in common."""
    # With "vision", text is still causal.
    if fields.get("use_bidirectional_attention", "vision") != "vision":
        raise fields.unsupported("use_bidirectional_attention", "null or 'vision'")
    windows = read_windows(fields, fields.size("sliding_window", 512), lambda i: (i + 1) % 6 > 0)
    bias = fields.flag("attention_bias", False)
    return read_sizes(fields, context=131_072, kv_heads=4, head_dim=256) | {
        "tied_head": fields.flag("tie_word_embeddings", True),
        "embedding_scale": fields.size("hidden_size") ** 0.5,
        "logit_cap": read_cap(fields, "final_logit_softcapping", None),
        "windows": (*windows[:-1], None),  # transformers gives the last layer full attention.
        "attention_scale": 1.0,
        "activation": fields.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        "norm_eps": fields.number("rms_norm_eps", 1e-6),
        "head_norms": True,
        "output_norms": True,
        "qkv_bias": bias,
        "out_bias": bias,
    }


def _read_experts(fields: Fields, activation: str) -> Experts | None:
    fields.ignore("num_experts", "top_k_experts")
    if not fields.flag("enable_moe_block", False):
        return None
    count = fields.size("num_experts", high=MOST_EXPERTS)
    expert = Mlp(fields.size("moe_intermediate_size"), activation)
    return Experts(expert, count, fields.size("top_k_experts", high=count), renormalize=True)


def _without_keys(naming: Naming, shared: range) -> Naming:
    """A checkpoint may hold key and value weights for layers that share. Nothing reads them."""
    unused = rf"layers\.({'|'.join(map(str, shared))})\.self_attn\.[kv]_(proj|norm)\.\w+"
    return dataclasses.replace(naming, buffers=f"{naming.buffers}|{unused}")
