"""What a family is called in GGUF. checkpoints/gguf/ reads the settings that all families have."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from specdec.checkpoints.families.fields import Fields

MODULES = {
    "embedding": "token_embd",
    "attention_norm": "blk.{}.attn_norm",
    "qkv": "blk.{}.attn_q blk.{}.attn_k blk.{}.attn_v",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "out": "blk.{}.attn_output",
    "mlp_norm": "blk.{}.ffn_norm",
    "up": "blk.{}.ffn_gate blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "router": "blk.{}.ffn_gate_inp",
    "experts_up": "blk.{}.ffn_gate_exps.{} blk.{}.ffn_up_exps.{}",
    "experts_down": "blk.{}.ffn_down_exps.{}",
    "final_norm": "output_norm",
    "head": "output",
}
"""As in `Naming.modules`. A file's stack of experts is cut into tensors with their numbers."""


@dataclasses.dataclass(frozen=True)
class GgufNames:
    model_type: str
    settings: Callable[[Fields], dict[str, Any]] = lambda _: {}
    """From the architecture's metadata, the fields of config.json that are the family's own."""
    modules: Mapping[str, str] = dataclasses.field(default_factory=lambda: MODULES)
    pairs_neighbours: bool = False
    """The converter has reordered queries and keys, so that rope turns neighbouring features."""


def expert_settings(fields: Fields) -> dict[str, Any]:
    return {
        "num_experts": fields.size("expert_count"),
        "num_experts_per_tok": fields.size("expert_used_count"),
    }
