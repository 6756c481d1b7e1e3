"""Reads the two kinds of attention that Gemma 4 and its assistants have."""

import dataclasses
from typing import Any

from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.rope import read_rope
from specdec.errors import SpecdecError
from specdec.models import Rope, TransformerConfig
from specdec.models.attention import Attention, SharedAttention
from specdec.models.rotary import ProportionalRope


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
