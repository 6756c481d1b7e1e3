"""Gemma 4: two kinds of attention, shared KV caches, per-layer inputs, and experts."""

import dataclasses
from typing import Any

from specdec.errors import SpecdecError
from specdec.io.blueprint import Blueprint
from specdec.io.families.common import (
    ACTIVATIONS,
    MOST_LAYERS,
    blueprint,
    read_cap,
    read_sizes,
    read_windows,
)
from specdec.io.families.fields import Fields
from specdec.io.families.gemma2 import GEMMA
from specdec.io.families.naming import Naming
from specdec.io.families.rope import read_rope
from specdec.models import Rope, TransformerConfig
from specdec.models.attention import Attention, SharedAttention
from specdec.models.compound import MlpBesideExperts, Scaled
from specdec.models.feed_forward import Experts, Mlp
from specdec.models.layer_inputs import LayerInputs, WithLayerInput
from specdec.models.layers import FeedForward, Layer
from specdec.models.rotary import ProportionalRope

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


def read_attentions(fields: Fields, settings: dict[str, Any]) -> list[Attention]:
    """Each layer's attention, as if it made its own keys and values."""
    key_is_value = fields.flag("attention_k_eq_v", False)
    by_kind = fields.section("rope_parameters")
    ropes = {
        "rope": _read_rope(fields, by_kind, "full_attention", ProportionalRope(1e6, 0.25)),
        "window_rope": _read_rope(fields, by_kind, "sliding_attention", Rope(1e4)),
    }
    by_kind.refuse_unread(all_matter=True)
    attentions = []
    for i, sizes in enumerate(_read_head_sizes(fields, settings, key_is_value)):
        merged: dict[str, Any] = settings | ropes | sizes
        plain: Any = TransformerConfig(**merged).layer(i).mixer
        own = {"value_norm": True, "key_is_value": key_is_value and plain.window is None}
        attentions.append(dataclasses.replace(plain, **own))
    return attentions


def sharing(attention: Attention, earlier: list[Attention]) -> SharedAttention:
    """`attention` with only queries. It reads the last of `earlier` that has the same window."""
    sources = [i for i, other in enumerate(earlier) if other.window == attention.window]
    if not sources or earlier[sources[-1]] != attention:
        raise SpecdecError(
            "num_kv_shared_layers makes a layer share keys and values, but no earlier layer has "
            "the same kind of attention and the same heads."
        )
    return SharedAttention(**vars(attention), source=sources[-1])


def _read_head_sizes(
    fields: Fields, settings: dict[str, Any], key_is_value: bool
) -> list[dict[str, int]]:
    """The published configs give the sizes of full attention; transformers saves them by layer."""
    usual = {name: settings[name] for name in ("head_dim", "kv_heads")}
    full = usual | {"head_dim": fields.size("global_head_dim", 512)}
    kv_heads = fields.size("num_global_key_value_heads", usual["kv_heads"])
    if fields.get("per_layer_config") is None:
        full |= {"kv_heads": kv_heads} if key_is_value else {}
        return [usual if window else full for window in settings["windows"]]
    by_layer, sizes = fields.section("per_layer_config"), [usual] * settings["layers"]
    for key in fields.get("per_layer_config"):
        if key.isdecimal() and int(key) < len(sizes):
            own = by_layer.section(key)
            sizes[int(key)] = {
                "head_dim": own.size("head_dim", usual["head_dim"]),
                "kv_heads": own.size("num_key_value_heads", usual["kv_heads"]),
            }
            own.refuse_unread(all_matter=True)
    by_layer.refuse_unread(all_matter=True)
    return sizes


def _read_rope(fields: Fields, by_kind: Fields, kind: str, default: Rope) -> Rope:
    if by_kind.get(kind) is None:
        return default
    section = by_kind.section(kind)
    if section.get("rope_type") != "proportional":
        return read_rope(fields, section, default.theta)
    theta = section.number("rope_theta", default.theta)
    rope = ProportionalRope(theta, section.number("partial_rotary_factor", 1.0))
    section.refuse_unread(all_matter=True)
    return rope


def _read_experts(fields: Fields, activation: str) -> Experts | None:
    fields.ignore("num_experts", "top_k_experts")
    if not fields.flag("enable_moe_block", False):
        return None
    count = fields.size("num_experts", high=MOST_LAYERS)
    expert = Mlp(fields.size("moe_intermediate_size"), activation)
    return Experts(expert, count, fields.size("top_k_experts", high=count), renormalize=True)


def _without_keys(naming: Naming, shared: range) -> Naming:
    """A checkpoint may hold key and value weights for layers that share. Nothing reads them."""
    unused = rf"layers\.({'|'.join(map(str, shared))})\.self_attn\.[kv]_(proj|norm)\.\w+"
    return dataclasses.replace(naming, buffers=f"{naming.buffers}|{unused}")
