"""Mixtral (arXiv 2401.04088): a Mistral with a few large experts."""

import dataclasses

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import read_experts, with_mixtures
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gguf_names import GgufNames, expert_settings
from specdec.checkpoints.families.llama import LLAMA, llama_like
from specdec.checkpoints.families.naming import TransformerBlueprint
from specdec.models import TransformerConfig
from specdec.models.feed_forward import Experts, Mlp

_MIXTURE = "layers.{}.block_sparse_moe"
_NAMING = dataclasses.replace(
    LLAMA,
    modules={
        **LLAMA.modules,
        "router": f"{_MIXTURE}.gate",
        "experts_up": f"{_MIXTURE}.experts.{{}}.w1 {_MIXTURE}.experts.{{}}.w3",
        "experts_down": f"{_MIXTURE}.experts.{{}}.w2",
    },
    # What transformers 5 writes if it is told not to restore the published names.
    aliases={
        "router": "layers.{}.mlp.gate",
        "experts_up": "layers.{}.mlp.experts.gate_up_proj",
        "experts_down": "layers.{}.mlp.experts.down_proj",
    },
)


def read(fields: Fields) -> Blueprint:
    config = TransformerConfig(
        **llama_like(fields, theta=1e6, eps=1e-5, context=131_072, kv_heads=8),
        windows=(fields.get("sliding_window") and fields.size("sliding_window"),),
    )
    expert = Mlp(config.mlp_width, config.activation)
    mixture = Experts(expert, *read_experts(fields, count=8, per_token=2), renormalize=True)
    return TransformerBlueprint(with_mixtures(config, mixture), _NAMING)


GGUF = GgufNames("mixtral", expert_settings, pairs_neighbours=True)
