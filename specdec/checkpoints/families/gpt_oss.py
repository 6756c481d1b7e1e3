"""gpt-oss: attention sinks, and experts that are published in MXFP4."""

import dataclasses
from typing import Any

import numpy as np

from specdec.checkpoints.blueprint import Blueprint, Recipe, StackRecipe, quantized_elsewhere
from specdec.checkpoints.families.common import read_experts, read_sizes, read_window, read_windows
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.llama import LLAMA
from specdec.checkpoints.families.mxfp4 import in_mxfp4
from specdec.checkpoints.families.naming import Naming, TransformerBlueprint
from specdec.checkpoints.families.rope import read_rope, rope_section
from specdec.errors import SpecdecError
from specdec.models import TransformerConfig
from specdec.models.feed_forward import Experts, Mlp
from specdec.models.layers import Layer
from specdec.ops import ClampedSwiglu
from specdec.ops.grids import GROUP

_EXPERTS = "layers.{}.mlp.experts"
_MODULES = {
    **LLAMA.modules,
    "sinks": "layers.{}.self_attn.sinks",
    "router": "layers.{}.mlp.router",
    "experts_up": f"{_EXPERTS}.gate_up_proj",
    "experts_up.bias": f"{_EXPERTS}.gate_up_proj_bias",
    "experts_down": f"{_EXPERTS}.down_proj",
    "experts_down.bias": f"{_EXPERTS}.down_proj_bias",
}
_YARN = dict(rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096)


def read(fields: Fields) -> Blueprint:
    fields.ignore("experts_per_token", "hidden_act")  # transformers reads neither.
    has_rope = fields.get("rope_scaling") or fields.get("rope_parameters")
    rope = rope_section(fields) if has_rope else Fields(_YARN)
    window = read_window(fields, default=128)
    bias = fields.flag("attention_bias", True)
    config = TransformerConfig(
        **read_sizes(fields, context=131_072, kv_heads=8, head_dim=64),
        tied_head=fields.flag("tie_word_embeddings", False),
        rope=read_rope(fields, rope, fields.number("rope_theta", 150_000)),
        windows=read_windows(fields, window, lambda i: i % 2 == 0),
        norm_eps=fields.number("rms_norm_eps", 1e-5),
        qkv_bias=bias,
        out_bias=bias,
    )
    mixture = Experts(
        Mlp(config.mlp_width, bias=True),
        *read_experts(fields, count=128, per_token=4),
        renormalize=True,
        router_bias=True,
        clamp=ClampedSwiglu(fields.number("swiglu_limit", 7), fields.number("swiglu_alpha", 1.702)),
    )
    mixers: list[Any] = [config.layer(i).mixer for i in range(config.layers)]
    stack = tuple(Layer(dataclasses.replace(mixer, sinks=True), mixture) for mixer in mixers)
    return TransformerBlueprint(dataclasses.replace(config, stack=stack), _naming(fields, config))


def _naming(fields: Fields, config: TransformerConfig) -> Naming:
    convert = transposed
    if fields.get("quantization_config"):
        if (method := fields.section("quantization_config").get("quant_method")) != "mxfp4":
            raise quantized_elsewhere(f"its quant_method is {method!r:.40}, not 'mxfp4'")
        if config.width % GROUP or config.mlp_width % GROUP:
            raise SpecdecError(
                f"In MXFP4, hidden_size and intermediate_size must be multiples of {GROUP}."
            )
        convert = in_mxfp4
    converters = dict.fromkeys(("experts_up.weight", "experts_down.weight"), convert)
    return dataclasses.replace(LLAMA, modules=_MODULES, bare=("sinks",), converters=converters)


def transposed(recipe: Recipe) -> Recipe:
    """Dequantized experts have their inputs first. Gates and values alternate in both layouts."""
    ((name, (count, outputs, inputs)),) = recipe.sources.items()
    sources = {name: (count, inputs, outputs)}
    return StackRecipe(recipe.parameter, sources, np.transpose, is_stacked=True)
