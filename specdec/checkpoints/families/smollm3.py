"""SmolLM3: a Llama in which some layers have no rotary embeddings."""

import dataclasses
from typing import Any

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import read_depth, read_window, read_windows
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gguf_names import GgufNames
from specdec.checkpoints.families.llama import LLAMA, llama_like
from specdec.checkpoints.families.naming import TransformerBlueprint
from specdec.models import TransformerConfig
from specdec.models.layers import Layer


def read(fields: Fields) -> Blueprint:
    fields.fill(tie_word_embeddings=True, sliding_window=None)
    fields.ignore("sliding_window", "max_window_layers")
    rotates, bias = _rotates(fields), fields.flag("attention_bias", False)
    window = read_window(fields) if fields.flag("use_sliding_window", False) else None
    config = TransformerConfig(
        **llama_like(fields, theta=2e6, context=32_768, kv_heads=4),
        windows=read_windows(fields, window, lambda i: not rotates[i]),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=fields.flag("mlp_bias", False),
    )
    layers = map(config.layer, range(config.layers))
    stack = tuple(layer if rotates[i] else _without_rope(layer) for i, layer in enumerate(layers))
    return TransformerBlueprint(dataclasses.replace(config, stack=stack), LLAMA)


def _rotates(fields: Fields) -> list[int]:
    """Despite its name, `no_rope_layers` has a 1 for each layer with rotary embeddings."""
    layers, period = read_depth(fields), fields.size("no_rope_layer_interval", 4)
    marks = fields.get("no_rope_layers", [(i + 1) % period > 0 for i in range(layers)])
    if not isinstance(marks, list) or len(marks) < layers or any(m not in (0, 1) for m in marks):
        raise fields.unsupported("no_rope_layers", f"a list of {layers} zeros and ones")
    return marks


def _without_rope(layer: Layer) -> Layer:
    attention: Any = layer.mixer
    return dataclasses.replace(layer, mixer=dataclasses.replace(attention, rope=None))


GGUF = GgufNames(
    "smollm3",
    lambda fields: {"no_rope_layers": fields.get("attention.rope_pattern")},
    pairs_neighbours=True,
)
