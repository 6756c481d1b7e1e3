"""Gemma 3, whose sliding-window layers have rotary settings of their own."""

from typing import Any

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import blueprint, read_cap
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gemma2 import GEMMA, gemma_like
from specdec.checkpoints.families.gguf_names import MODULES, GgufNames
from specdec.checkpoints.families.rope import read_rope

_CONTEXT = 131_072


def read(fields: Fields) -> Blueprint:
    # The published multimodal configs leave even these out.
    fields.fill(vocab_size=262_208, num_attention_heads=8, head_dim=256)
    fields.fill(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26)
    fields.fill(max_position_embeddings=_CONTEXT)
    by_kind = fields.section("rope_parameters")
    full, local = by_kind.section("full_attention"), by_kind.section("sliding_attention")
    by_kind.refuse_unread(all_matter=True)
    theta = full.number("rope_theta", fields.number("rope_theta", 1e6))
    if fields.get("rope_scaling"):
        full = fields.section("rope_scaling")
    period = fields.size("sliding_window_pattern", 6)
    settings = gemma_like(fields, _CONTEXT, period, read_rope(fields, full, theta))
    # The published context already counts the factor of 8 by which it was stretched.
    if fields.size("max_position_embeddings") == _CONTEXT:
        settings["max_context"] = _CONTEXT
    return blueprint(
        GEMMA,
        settings,
        window_rope=read_rope(fields, local, fields.number("rope_local_base_freq", 1e4)),
        head_norms=True,
        logit_cap=read_cap(fields, "final_logit_softcapping", None),
    )


def _from_gguf(fields: Fields) -> dict[str, Any]:
    """Files do not state the attention's scale. As in llama.cpp, the 27B is known by its depth."""
    width, heads = fields.size("embedding_length"), fields.size("attention.head_count")
    is_27b, window = fields.size("block_count") == 62, fields.get("attention.sliding_window")
    return {
        "query_pre_attn_scalar": width // heads if is_27b else fields.size("attention.key_length"),
        "sliding_window": window or None,
        "sliding_window_pattern": fields.size("attention.sliding_window_pattern", 6),
        "rope_local_base_freq": fields.get("rope.freq_base_swa"),
        "final_logit_softcapping": fields.get("final_logit_softcapping") or None,
    }


GGUF = GgufNames(
    "gemma3_text",
    _from_gguf,
    MODULES | {"out_norm": "blk.{}.post_attention_norm", "down_norm": "blk.{}.post_ffw_norm"},
)
