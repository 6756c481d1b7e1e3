"""What the families' configs have in common.

Where a config leaves a field out, the default is that of transformers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from specdec.io.blueprint import Blueprint
from specdec.io.families.fields import Fields
from specdec.io.families.naming import Naming, TransformerBlueprint
from specdec.io.families.rope import read_rope, rope_section
from specdec.models import Rope, TransformerConfig
from specdec.models.layers import FeedForward

MOST_LAYERS = 4096
MOST_EXPERTS = 4096


SILU = {"silu": "silu", "swish": "silu"}


ACTIVATIONS = SILU | {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def blueprint(naming: Naming, shared: dict[str, Any], **own: Any) -> Blueprint:
    return TransformerBlueprint(TransformerConfig(**shared, **own), naming)


def with_mixtures(
    config: TransformerConfig, mixture: FeedForward, has_one: Callable[[int], bool] = lambda _: True
) -> TransformerConfig:
    """`config`, with `mixture` in place of the MLP of the chosen layers."""
    layers = (config.layer(i) for i in range(config.layers))
    stack = (
        dataclasses.replace(layer, feed_forward=mixture) if has_one(i) else layer
        for i, layer in enumerate(layers)
    )
    return dataclasses.replace(config, stack=tuple(stack))


def read_experts(fields: Fields, count: int, per_token: int) -> tuple[int, int]:
    """How many experts a layer has, under either name, and how many of them a token uses."""
    count = fields.size("num_experts", count, high=MOST_EXPERTS)
    count = fields.size("num_local_experts", count, high=MOST_EXPERTS)
    return count, fields.size("num_experts_per_tok", per_token, high=count)


def read_depth(fields: Fields) -> int:
    return fields.size("num_hidden_layers", high=MOST_LAYERS)


def read_sizes(
    fields: Fields, context: int, kv_heads: int | None = None, head_dim: int | None = None
) -> dict[str, Any]:
    width, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    if kv_heads is None or fields.is_null("num_key_value_heads"):
        kv_heads = heads
    return {
        "vocab_size": fields.size("vocab_size"),
        "width": width,
        "layers": read_depth(fields),
        "heads": heads,
        "kv_heads": fields.size("num_key_value_heads", kv_heads),
        "head_dim": fields.size("head_dim", head_dim or width // heads),
        "mlp_width": fields.size("intermediate_size"),
        "max_context": fields.size("max_position_embeddings", context),
    }


def plain_rope(fields: Fields) -> Rope:
    return read_rope(fields, rope_section(fields), fields.number("rope_theta", 1e4))


def read_cap(fields: Fields, name: str, default: float | None) -> float | None:
    is_off = fields.is_null(name) or fields.get(name, default) is None
    return None if is_off else fields.number(name, default)


def read_window(fields: Fields) -> int | None:
    return None if fields.is_null("sliding_window") else fields.size("sliding_window", 4096)


def read_windows(
    fields: Fields, window: int | None, slides: Callable[[int], bool]
) -> tuple[int | None, ...]:
    """Each layer's window. `slides` picks the layers with one, unless the config lists them."""
    layers, kinds = read_depth(fields), fields.get("layer_types")
    if kinds is None:
        return tuple(window if slides(i) else None for i in range(layers))
    known = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise fields.unsupported("layer_types", f"a list of {layers} entries from {known}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
