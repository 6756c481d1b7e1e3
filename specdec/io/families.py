"""The supported architectures: for each, how to read its config and what its tensors are called.

Where a config leaves a field out, the default is that of transformers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from specdec.errors import SpecdecError
from specdec.io.blueprint import Blueprint, quantized_elsewhere
from specdec.io.fields import Fields
from specdec.io.mamba_naming import JAMBA, MAMBA, MambaBlueprint
from specdec.io.naming import Naming, TransformerBlueprint
from specdec.io.rope import read_rope, rope_section
from specdec.models.config import TransformerConfig
from specdec.models.mamba_config import MambaConfig
from specdec.models.rotary import Rope

_MOST_LAYERS = 4096
_SILU = {"silu": "silu", "swish": "silu"}
_ACTIVATIONS = _SILU | {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

_LLAMA = Naming(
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
_GEMMA = dataclasses.replace(
    _LLAMA,
    modules={
        **_LLAMA.modules,
        "out_norm": "layers.{}.post_attention_layernorm",
        "mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "down_norm": "layers.{}.post_feedforward_layernorm",
    },
    norm_offset=1.0,
)
_GPT2 = Naming(
    prefix="transformer.",
    modules={
        "embedding": "wte",
        "positions": "wpe",
        "attention_norm": "h.{}.ln_1",
        "qkv": "h.{}.attn.c_attn",
        "out": "h.{}.attn.c_proj",
        "mlp_norm": "h.{}.ln_2",
        "up": "h.{}.mlp.c_fc",
        "down": "h.{}.mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
    buffers=r"h\.\d+\.attn\.(bias|masked_bias)",
    inputs_first=True,
    stacked_qkv=True,
)
_GPT_NEOX = Naming(
    prefix="gpt_neox.",
    modules={
        "embedding": "embed_in",
        "attention_norm": "layers.{}.input_layernorm",
        "qkv": "layers.{}.attention.query_key_value",
        "out": "layers.{}.attention.dense",
        "mlp_norm": "layers.{}.post_attention_layernorm",
        "up": "layers.{}.mlp.dense_h_to_4h",
        "down": "layers.{}.mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": "embed_out",
    },
    buffers=r"layers\.\d+\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)",
)


def _llama(fields: Fields) -> Blueprint:
    bias = fields.flag("attention_bias", False)
    settings = _llama_like(fields, context=2048)
    mlp_bias = fields.flag("mlp_bias", False)
    return _blueprint(_LLAMA, settings, qkv_bias=bias, out_bias=bias, mlp_bias=mlp_bias)


def _mistral(fields: Fields) -> Blueprint:
    settings = _llama_like(fields, context=131_072, kv_heads=8)
    return _blueprint(_LLAMA, settings, windows=(_window(fields),))


def _qwen2(fields: Fields) -> Blueprint:
    settings = _llama_like(fields, context=32_768)
    return _blueprint(_LLAMA, settings, windows=_qwen_windows(fields), qkv_bias=True)


def _qwen3(fields: Fields) -> Blueprint:
    bias = fields.flag("attention_bias", False)
    settings = _llama_like(fields, context=32_768, head_dim=128)
    windows = _qwen_windows(fields)
    return _blueprint(
        _LLAMA, settings, windows=windows, head_norms=True, qkv_bias=bias, out_bias=bias
    )


def _gemma2(fields: Fields) -> Blueprint:
    return _blueprint(
        _GEMMA,
        _gemma_like(fields, context=8192, period=2),
        attention_cap=_cap(fields, "attn_logit_softcapping", 50.0),
        logit_cap=_cap(fields, "final_logit_softcapping", 30.0),
    )


def _gemma3(fields: Fields) -> Blueprint:
    by_kind = fields.section("rope_parameters")
    full, local = by_kind.section("full_attention"), by_kind.section("sliding_attention")
    by_kind.refuse_unread(all_matter=True)
    theta = full.number("rope_theta", fields.number("rope_theta", 1e6))
    if fields.get("rope_scaling"):
        full = fields.section("rope_scaling")
    period = fields.size("sliding_window_pattern", 6)
    return _blueprint(
        _GEMMA,
        _gemma_like(fields, context=131_072, period=period, rope=read_rope(fields, full, theta)),
        window_rope=read_rope(fields, local, fields.number("rope_local_base_freq", 1e4)),
        head_norms=True,
        logit_cap=_cap(fields, "final_logit_softcapping", None),
    )


def _gpt2(fields: Fields) -> Blueprint:
    width, heads = fields.size("n_embd"), fields.size("n_head")
    config = TransformerConfig(
        vocab_size=fields.size("vocab_size", 50_257),
        width=width,
        layers=fields.size("n_layer", high=_MOST_LAYERS),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp_width=fields.size("n_inner", 4 * width),
        max_context=fields.size("n_positions", 1024),
        tied_head=fields.flag("tie_word_embeddings", True),
        rope=None,
        attention_scale=None if fields.flag("scale_attn_weights", True) else 1.0,
        scale_by_depth=fields.flag("scale_attn_by_inverse_layer_idx", False),
        activation=fields.choice("activation_function", _ACTIVATIONS, "gelu_new"),
        gated=False,
        layer_norm=True,
        norm_eps=fields.number("layer_norm_epsilon", 1e-5),
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )
    return TransformerBlueprint(config, _GPT2)


def _gpt_neox(fields: Fields) -> Blueprint:
    bias = fields.flag("attention_bias", True)
    theta = fields.number("rotary_emb_base", fields.number("rope_theta", 1e4))
    return _blueprint(
        _GPT_NEOX,
        _sizes(fields, context=2048),
        tied_head=fields.flag("tie_word_embeddings", False),
        rope=read_rope(fields, rope_section(fields), theta, fields.number("rotary_pct", 0.25)),
        activation=fields.choice("hidden_act", _ACTIVATIONS, "gelu"),
        gated=False,
        parallel=fields.flag("use_parallel_residual", True),
        layer_norm=True,
        norm_eps=fields.number("layer_norm_eps", 1e-5),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=True,
    )


def _mamba(fields: Fields) -> Blueprint:
    # These concern initialisation, or choose between kernels with the same result.
    fields.ignore("time_step_scale", "rescale_prenorm_residual", "residual_in_fp32")
    fields.ignore("fused_add_norm", "rms_norm")
    width = fields.size("hidden_size")
    config = MambaConfig(
        vocab_size=fields.size("vocab_size"),
        width=width,
        layers=_layers(fields),
        max_context=2**30,
        tied_head=fields.flag("tie_word_embeddings", True),
        activation=fields.choice("hidden_act", _SILU, "silu"),
        norm_eps=fields.number("layer_norm_epsilon", 1e-5),
        inner_width=fields.size("intermediate_size", fields.size("expand", 2) * width),
        state_size=fields.size("state_size", 16),
        conv_size=fields.size("conv_kernel", 4),
        step_rank=_step_rank(fields, "time_step_rank"),
        conv_bias=fields.flag("use_conv_bias", True),
        mixer_bias=fields.flag("use_bias", False),
    )
    return MambaBlueprint(config, MAMBA)


def _jamba(fields: Fields) -> Blueprint:
    def every(kind: str, period: int, offset: int) -> tuple[int, ...]:
        period = fields.size(f"{kind}_layer_period", period)
        offset = fields.size(f"{kind}_layer_offset", offset, low=0, high=period - 1)
        return tuple(range(offset, _layers(fields), period))

    experts, mixtures = fields.size("num_experts", 16, high=_MOST_LAYERS), every("expert", 2, 1)
    config = MambaConfig(
        **_sizes(fields, context=262_144, kv_heads=8),
        tied_head=fields.flag("tie_word_embeddings", False),
        activation=fields.choice("hidden_act", _SILU, "silu"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        inner_width=fields.size("mamba_expand", 2) * fields.size("hidden_size"),
        state_size=fields.size("mamba_d_state", 16),
        conv_size=fields.size("mamba_d_conv", 4),
        step_rank=_step_rank(fields, "mamba_dt_rank"),
        conv_bias=fields.flag("mamba_conv_bias", True),
        mixer_bias=fields.flag("mamba_proj_bias", False),
        selection_norms=True,
        attention_layers=every("attn", 8, 4),
        has_mlp=True,
        expert_layers=mixtures if experts > 1 else (),
        experts=experts,
        experts_per_token=min(fields.size("num_experts_per_tok", 2), experts),
    )
    return MambaBlueprint(config, JAMBA)


FAMILIES: dict[str, Callable[[Fields], Blueprint]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "mamba": _mamba,
    "jamba": _jamba,
}
"""By the `model_type` of config.json."""


def read_blueprint(config: dict[str, Any]) -> Blueprint:
    """The model that the content of config.json describes."""
    fields = Fields(config)
    supported = f"The supported model types are {', '.join(FAMILIES)}."
    for name in ("quantization_config", "quantization", "compression_config"):
        if fields.get(name):
            raise SpecdecError(f"{quantized_elsewhere(f'it has a {name}')} {supported}")
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise SpecdecError(f"The model_type {kind!r:.60} is not supported. {supported}")
    classes = str(fields.get("architectures", ""))
    if ("For" in classes and "ForCausalLM" not in classes) or not fields.flag("is_causal", True):
        raise SpecdecError(
            f"This is not a causal language model ({classes:.100}). Use one that generates text."
        )
    own_code = str(fields.get("auto_map"))
    # Jamba was first published with a copy of the code that transformers then took in.
    if "AutoModel" in own_code and "modeling_jamba.JambaForCausalLM" not in own_code:
        raise SpecdecError(
            f"auto_map names the checkpoint's own code, which is never run. {supported} If the "
            "model is a plain one of these, delete auto_map from a copy."
        )
    blueprint = FAMILIES[kind](fields)
    fields.refuse_unread()
    return blueprint


def _blueprint(naming: Naming, shared: dict[str, Any], **own: Any) -> Blueprint:
    return TransformerBlueprint(TransformerConfig(**shared, **own), naming)


def _layers(fields: Fields) -> int:
    return fields.size("num_hidden_layers", high=_MOST_LAYERS)


def _step_rank(fields: Fields, name: str) -> int:
    is_auto = fields.get(name, "auto") == "auto"
    return -(-fields.size("hidden_size") // 16) if is_auto else fields.size(name)


def _sizes(
    fields: Fields, context: int, kv_heads: int | None = None, head_dim: int | None = None
) -> dict[str, Any]:
    width, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    if kv_heads is None or fields.is_null("num_key_value_heads"):
        kv_heads = heads
    return {
        "vocab_size": fields.size("vocab_size"),
        "width": width,
        "layers": _layers(fields),
        "heads": heads,
        "kv_heads": fields.size("num_key_value_heads", kv_heads),
        "head_dim": fields.size("head_dim", head_dim or width // heads),
        "mlp_width": fields.size("intermediate_size"),
        "max_context": fields.size("max_position_embeddings", context),
    }


def _plain_rope(fields: Fields) -> Rope:
    return read_rope(fields, rope_section(fields), fields.number("rope_theta", 1e4))


def _llama_like(fields: Fields, **defaults: Any) -> dict[str, Any]:
    return _sizes(fields, **defaults) | {
        "tied_head": fields.flag("tie_word_embeddings", False),
        "rope": _plain_rope(fields),
        "activation": fields.choice("hidden_act", _ACTIVATIONS, "silu"),
        "norm_eps": fields.number("rms_norm_eps", 1e-6),
    }


def _gemma_like(
    fields: Fields, context: int, period: int, rope: Rope | None = None
) -> dict[str, Any]:
    """Every layer has a window, but for the last of each `period`."""
    fields.ignore("hidden_act", "sliding_window_size")  # Older names that nothing reads.
    bias = fields.flag("attention_bias", False)
    return _sizes(fields, context, kv_heads=4, head_dim=256) | {
        "tied_head": fields.flag("tie_word_embeddings", True),
        "embedding_scale": fields.size("hidden_size") ** 0.5,
        "rope": rope or _plain_rope(fields),
        "windows": _windows(fields, _window(fields), lambda i: (i + 1) % period > 0),
        "attention_scale": fields.number("query_pre_attn_scalar", 256) ** -0.5,
        "activation": fields.choice("hidden_activation", _ACTIVATIONS, "gelu_pytorch_tanh"),
        "norm_eps": fields.number("rms_norm_eps", 1e-6),
        "output_norms": True,
        "qkv_bias": bias,
        "out_bias": bias,
    }


def _cap(fields: Fields, name: str, default: float | None) -> float | None:
    is_off = fields.is_null(name) or fields.get(name, default) is None
    return None if is_off else fields.number(name, default)


def _window(fields: Fields) -> int | None:
    return None if fields.is_null("sliding_window") else fields.size("sliding_window", 4096)


def _qwen_windows(fields: Fields) -> tuple[int | None, ...]:
    fields.ignore("sliding_window")
    window = _window(fields) if fields.flag("use_sliding_window", False) else None
    first = fields.size("max_window_layers", 28, low=0)
    return _windows(fields, window, lambda i: i >= first)


def _windows(
    fields: Fields, window: int | None, slides: Callable[[int], bool]
) -> tuple[int | None, ...]:
    """Each layer's window. `slides` picks the layers with one, unless the config lists them."""
    layers, kinds = _layers(fields), fields.get("layer_types")
    if kinds is None:
        return tuple(window if slides(i) else None for i in range(layers))
    known = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise fields.unsupported("layer_types", f"a list of {layers} entries from {known}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
