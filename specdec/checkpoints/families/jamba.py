"""Jamba (arXiv 2403.19887): state spaces, attention and experts."""

import dataclasses

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import MOST_EXPERTS, SILU, read_depth, read_sizes
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.llama import LLAMA
from specdec.checkpoints.families.mamba import MAMBA, STATE_SPACE, read_step_rank
from specdec.checkpoints.families.naming import TransformerBlueprint
from specdec.models import MambaConfig

_NAMING = dataclasses.replace(
    MAMBA,
    prefix="model.",
    modules={
        **LLAMA.modules,
        **{ours: f"layers.{{}}.mamba.{theirs}" for ours, theirs in STATE_SPACE.items()},
        "mixer_norm": "layers.{}.input_layernorm",
        "mlp_norm": "layers.{}.pre_ff_layernorm",
        "up": "layers.{}.feed_forward.gate_proj layers.{}.feed_forward.up_proj",
        "down": "layers.{}.feed_forward.down_proj",
        "final_norm": "final_layernorm",
    },
).with_experts("layers.{}.feed_forward.router", "layers.{}.feed_forward.experts")


def read(fields: Fields) -> Blueprint:
    def every(kind: str, period: int, offset: int) -> tuple[int, ...]:
        period = fields.size(f"{kind}_layer_period", period)
        offset = fields.size(f"{kind}_layer_offset", offset, low=0, high=period - 1)
        return tuple(range(offset, read_depth(fields), period))

    experts, mixtures = fields.size("num_experts", 16, high=MOST_EXPERTS), every("expert", 2, 1)
    config = MambaConfig(
        **read_sizes(fields, context=262_144, kv_heads=8),
        tied_head=fields.flag("tie_word_embeddings", False),
        activation=fields.choice("hidden_act", SILU, "silu"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        inner_width=fields.size("mamba_expand", 2) * fields.size("hidden_size"),
        state_size=fields.size("mamba_d_state", 16),
        conv_size=fields.size("mamba_d_conv", 4),
        step_rank=read_step_rank(fields, "mamba_dt_rank"),
        conv_bias=fields.flag("mamba_conv_bias", True),
        mixer_bias=fields.flag("mamba_proj_bias", False),
        selection_norms=True,
        attention_layers=every("attn", 8, 4),
        has_mlp=True,
        expert_layers=mixtures if experts > 1 else (),
        experts=experts,
        experts_per_token=min(fields.size("num_experts_per_tok", 2), experts),
    )
    return TransformerBlueprint(config, _NAMING)
