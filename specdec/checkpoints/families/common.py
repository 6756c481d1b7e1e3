"""What the families' configs have in common.

Where a config leaves a field out, the default is that of transformers.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.naming import Naming, TransformerBlueprint
from specdec.checkpoints.families.rope import read_context, read_rope, rope_section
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


# A scale of 1 changes nothing, except in attention, where it replaces the usual one.
_FACTOR = re.compile(r"(?!.*(attn|attention|query)).*(scale|multiplier|factor).*")
_SYNONYMS = {
    "hidden_activation": "hidden_act",
    "activation_function": "hidden_act",
    "layer_norm_eps": "rms_norm_eps",
    "layer_norm_epsilon": "rms_norm_eps",
    "norm_eps": "rms_norm_eps",
    "rotary_emb_base": "rope_theta",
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
    fields.fill(max_position_embeddings=context, head_dim=head_dim)  # Rope scaling reads them too.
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
        "max_context": read_context(fields, context),
    }


def ignore_neutral(fields: Fields) -> None:
    """Marks the unread fields that describe the model as it was read anyway."""
    unread = fields.unread()
    window, kinds = unread.get("sliding_window"), unread.get("layer_types")
    never_slides = isinstance(window, int) and window >= read_context(fields, 2**30)
    if never_slides or fields.peek("use_sliding_window") is False:
        fields.ignore("sliding_window")
    if isinstance(kinds, list) and all(kind == "full_attention" for kind in kinds):
        fields.ignore("layer_types")
    for name, value in unread.items():
        is_one = value == 1 and value is not True and _FACTOR.fullmatch(name)
        repeats = name in _SYNONYMS and value == fields.peek(_SYNONYMS[name])
        if is_one or repeats or (name == "position_embedding_type" and value in ("rope", "rotary")):
            fields.ignore(name)


def plain_rope(fields: Fields, theta: float = 1e4) -> Rope:
    return read_rope(fields, rope_section(fields), fields.number("rope_theta", theta))


def read_cap(fields: Fields, name: str, default: float | None) -> float | None:
    is_off = fields.is_null(name) or fields.get(name, default) is None
    return None if is_off else fields.number(name, default)


def read_window(fields: Fields, default: int = 4096) -> int | None:
    return None if fields.is_null("sliding_window") else fields.size("sliding_window", default)


def read_layer_types(fields: Fields, known: list[str]) -> list[str] | None:
    """Each layer's kind of mixer, if the config lists them."""
    layers, kinds = read_depth(fields), fields.get("layer_types")
    if kinds is None:
        return None
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in known for k in kinds):
        raise fields.unsupported("layer_types", f"a list of {layers} entries from {known}")
    return kinds


def read_windows(
    fields: Fields, window: int | None, slides: Callable[[int], bool]
) -> tuple[int | None, ...]:
    """Each layer's window. `slides` picks the layers with one, unless the config lists them."""
    known = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    if (kinds := read_layer_types(fields, known)) is None:
        return tuple(window if slides(i) else None for i in range(read_depth(fields)))
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
