"""Gemma 4's assistants."""

import dataclasses
from typing import Any

from specdec.checkpoints.blueprint import Tensors
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gemma4 import GEMMA4, read_settings
from specdec.checkpoints.families.gemma4_attention import read_attentions
from specdec.checkpoints.heads.blueprint import HeadBlueprint, HeadFormat
from specdec.errors import SpecdecError
from specdec.models import TransformerConfig
from specdec.models.attention import SharedAttention
from specdec.models.compound import Scaled
from specdec.models.feed_forward import Mlp
from specdec.models.heads import AssistantHead
from specdec.models.heads.draft_head import TargetSpec
from specdec.models.layers import Layer

_UNIFIED = "gemma4_unified_assistant"
_NAMING = dataclasses.replace(
    GEMMA4,
    modules={**GEMMA4.modules, "fuse": "pre_projection", "widen": "post_projection"},
    # The clusters only let the reference skip most of the output matrix, which is quantized here.
    buffers=rf"{GEMMA4.buffers}|masked_embedding\..*",
)


@dataclasses.dataclass(frozen=True)
class _Blueprint(HeadBlueprint):
    def adapt(self, tensors: Tensors) -> tuple[HeadBlueprint, Tensors]:
        # Its table is only an output matrix. Tokens come in through the target's embedding.
        found = dict(tensors)
        if table := found.pop("model.embed_tokens.weight", None):
            found.setdefault("lm_head.weight", table)
        if "lm_head.weight" not in found:
            raise SpecdecError("It lacks 'model.embed_tokens.weight'. Use a complete copy.")
        return super().adapt(found)


def _recognises(config: dict[str, Any]) -> bool:
    return config.get("model_type") in ("gemma4_assistant", _UNIFIED)


def _read(fields: Fields, target_layers: int | None) -> HeadBlueprint:
    if target_layers is None:
        raise SpecdecError("An assistant needs a Gemma 4 target as specdec.load gives it.")
    text = fields.section("text_config")
    if fields.get("model_type") == _UNIFIED:
        text.fill(sliding_window=1024)
    settings = read_settings(text)
    mlp = Scaled(Mlp(settings["mlp_width"], settings["activation"]))
    # Which of the target's layers each one reads is settled when it meets the target.
    mixers = (SharedAttention(**vars(own), source=0) for own in read_attentions(text, settings))
    head = AssistantHead(
        {},
        TransformerConfig(**settings, stack=tuple(Layer(mixer, mlp) for mixer in mixers)),
        taps=(target_layers,),
        target=TargetSpec(fields.size("backbone_hidden_size", 1536)),
        output_size=settings["vocab_size"],
    )
    return _Blueprint(head, _NAMING)


FORMAT = HeadFormat("a Gemma 4 assistant", _recognises, _read)
