"""Gemma 3, whose sliding-window layers have rotary settings of their own."""

from specdec.io.blueprint import Blueprint
from specdec.io.families.common import blueprint, read_cap
from specdec.io.families.fields import Fields
from specdec.io.families.gemma2 import GEMMA, gemma_like
from specdec.io.families.rope import read_rope


def read(fields: Fields) -> Blueprint:
    # The published multimodal configs leave even these out.
    fields.fill(vocab_size=262_208, num_attention_heads=8)
    fields.fill(hidden_size=2304, intermediate_size=9216, num_hidden_layers=26)
    by_kind = fields.section("rope_parameters")
    full, local = by_kind.section("full_attention"), by_kind.section("sliding_attention")
    by_kind.refuse_unread(all_matter=True)
    theta = full.number("rope_theta", fields.number("rope_theta", 1e6))
    if fields.get("rope_scaling"):
        full = fields.section("rope_scaling")
    period = fields.size("sliding_window_pattern", 6)
    return blueprint(
        GEMMA,
        gemma_like(fields, context=131_072, period=period, rope=read_rope(fields, full, theta)),
        window_rope=read_rope(fields, local, fields.number("rope_local_base_freq", 1e4)),
        head_norms=True,
        logit_cap=read_cap(fields, "final_logit_softcapping", None),
    )
