"""EAGLE-3 and 3.1, as EAGLE, SpecForge, AngelSlim, speculators and DeepSpec write them.

By default the taps lie after 2, L // 2 and L - 3 of the target's L layers. SpecForge's, AngelSlim's
and DeepSpec's lists of layers need 1 added, and speculators' does not. EAGLE-3.1 is `fc_norm` with
`norm_output`, which feeds the head its own features after the final norm. In SpecForge's layout, as
in its trainer, that key only switches the norm before the output matrix. The rotary settings are
the head's own, and its `max_position_embeddings` is no limit.
"""

import dataclasses
from pathlib import Path
from typing import Any

from specdec.checkpoints.blueprint import Tensors
from specdec.checkpoints.families.common import ACTIVATIONS, plain_rope, read_sizes, read_windows
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.llama import LLAMA
from specdec.checkpoints.families.naming import Naming
from specdec.checkpoints.heads.blueprint import (
    HeadBlueprint,
    HeadFormat,
    architecture,
    read_taps,
    read_target_name,
)
from specdec.checkpoints.heads.configs import refuse_unknown
from specdec.checkpoints.heads.speculators import BUFFERS, common_entries, default_taps
from specdec.errors import SpecdecError
from specdec.models import TransformerConfig
from specdec.models.heads import Eagle3Head
from specdec.models.heads.draft_head import TargetSpec
from specdec.models.heads.eagle3 import with_paired_input

_DEEPSPEC = "Qwen3Eagle3Model"
_SPECFORGE = "LlamaForCausalLMEagle3"
_CLASSES = (_SPECFORGE, "Eagle3LlamaForCausalLM", _DEEPSPEC)
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# NVIDIA's Model Optimizer adds these to SpecForge's layout. Each is given at EAGLE-3's value.
_OF_NVIDIA = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
}


@dataclasses.dataclass(frozen=True)
class _Blueprint(HeadBlueprint):
    def adapt(self, tensors: Tensors) -> tuple[HeadBlueprint, Tensors]:
        renamed = {name.replace("midlayer.", "layers.0."): each for name, each in tensors.items()}
        blueprint, found = super().adapt(renamed if len(renamed) == len(tensors) else tensors)
        head: Any = blueprint.head
        if head.config.width != head.target.width and not (head.has_embedding and head.output_size):
            raise SpecdecError(
                "It is not as wide as its target, so it needs its own embed_tokens and lm_head. "
                "Use a complete copy of the head."
            )
        # Heads with the same layer differ in model_type, and copy the target's other settings.
        config = dataclasses.replace(
            head.config,
            head_norms="layers.0.self_attn.q_norm.weight" in found,
            qkv_bias="layers.0.self_attn.q_proj.bias" in found,
            out_bias="layers.0.self_attn.o_proj.bias" in found,
            mlp_bias="layers.0.mlp.up_proj.bias" in found,
        )
        paired = with_paired_input(config, head.config.layer(0).mixer.norm_before_residual)
        norms = {"tap_norms": "fc_norm.0.weight", "joint_norm": "input_norm.weight"}
        stored = {field: True for field, name in norms.items() if name in found}
        return blueprint.with_head(config=paired, **stored), found


def save(head: Eagle3Head, steps: int, target_classes: list[str], folder: Path) -> None:
    """Writes a head with Llama layers in the layout of speculators, which vLLM serves."""
    layer = {
        "model_type": "llama",
        "hidden_act": "silu",
        "bos_token_id": None,
        "eos_token_id": None,
    }
    first: Any = head.config.layer(0).mixer
    entries = common_entries(head, "eagle3", steps, target_classes, **layer) | {
        "architectures": ["Eagle3DraftModel"],
        _LAYER_IDS: list(head.taps),
        "num_target_layers": head.target.layers,
        "norm_before_residual": first.norm_before_residual,
        "norm_before_fc": head.joint_norm,
        "fc_norm": head.tap_norms,
        "norm_output": head.norm_output,
    }
    HeadBlueprint(head, _naming(len(head.taps))).save(entries, folder)


def _recognises(config: dict[str, Any]) -> bool:
    if "speculators_model_type" in config:
        return config["speculators_model_type"] == "eagle3"
    is_official = architecture(config) == "LlamaForCausalLM" and "draft_vocab_size" in config
    return is_official or architecture(config) in _CLASSES


def _read(fields: Fields, target_layers: int | None) -> HeadBlueprint:
    is_nested = bool(fields.get("speculators_model_type"))
    options = fields.section("eagle_config")
    for name, usual in (_OF_NVIDIA | {"use_aux_hidden_state": True}).items():
        if options.get(name, usual) != usual:
            raise options.unsupported(name, str(usual).lower())
    is_nvidias = any(options.get(name) is not None for name in _OF_NVIDIA)
    is_specforges = architecture({"architectures": fields.get("architectures")}) == _SPECFORGE
    layer = fields.section("transformer_layer_config") if is_nested else fields
    config = _read_layers(layer)
    residual = options.flag("norm_before_residual", fields.flag("norm_before_residual", False))
    taps = _read_taps(fields, options, target_layers)
    depth = fields.size("num_target_layers") if fields.get("num_target_layers") else None
    width = fields.size("target_hidden_size", config.width)
    # SpecForge's key switches the norm before the output matrix, and not that of the features.
    if is_specforges and not (is_nested or is_nvidias):
        norms: dict[str, Any] = {"norm_logits": fields.flag("norm_output", True)}
    else:
        norms = {"norm_output": fields.flag("norm_output", False)}
    head = Eagle3Head(
        {},
        with_paired_input(config, residual),
        taps=taps,
        target=TargetSpec(width, depth, read_target_name(fields)),
        output_size=fields.size("draft_vocab_size", config.vocab_size),
        tap_norms=fields.flag("fc_norm", False),
        joint_norm=options.flag("norm_before_fc", fields.flag("norm_before_fc", False)),
        logit_scale=fields.number("logit_scale", 1),
        **norms,
    )
    ids, doubt = read_taps(options, _LAYER_IDS), None
    options.ignore("parallel_draft_heads_num_layers")  # There are none with one step.
    refuse_unknown(options, layer, fields)
    # NVIDIA's heads have either numbering. EAGLE's first tap is 2, so a first id of 1 tells too.
    if is_nvidias and ids and taps != ids and ids[0] != 1 and not fields.get(_LAYER_IDS):
        doubt = (
            f"This head's eagle_config names the layers {list(ids)}, and its maker counts them in "
            f"two ways. Pass taps={ids} or taps={taps}, or put that list at the top of a copy's "
            f"config.json as {_LAYER_IDS}. The right one gives the higher acceptance length."
        )
    return _Blueprint(head, _naming(len(taps)), doubts_taps=doubt)


def _read_layers(fields: Fields) -> TransformerConfig:
    """The rotary settings are the head's own, even where its target has others."""
    sizes = read_sizes(fields, context=2048, head_dim=None)
    slides = fields.flag("use_sliding_window", False)
    window = fields.size("sliding_window") if fields.get("sliding_window") else None
    return TransformerConfig(
        **sizes,
        rope=plain_rope(fields),
        windows=read_windows(fields, window, lambda _: slides),
        activation=fields.choice("hidden_act", ACTIVATIONS, "silu"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
    )


def _read_taps(fields: Fields, options: Fields, target_layers: int | None) -> tuple[int, ...]:
    """speculators counts the layers before a state. The others name the layer that gives it."""
    fields.ignore("target_layer_ids")
    if taps := read_taps(fields, _LAYER_IDS) or read_taps(fields, "target_layer_ids", 1):
        return taps
    if ids := read_taps(options, _LAYER_IDS):
        # Some publishers use SpecForge's key with the other numbering. That shows in an id that
        # names no layer, or in EAGLE's default taps, which SpecForge would write as one less.
        is_counted = target_layers and (target_layers in ids or ids == default_taps(target_layers))
        return ids if is_counted else tuple(i + 1 for i in ids)
    if target_layers is None:
        raise SpecdecError(
            f"It names no taps, and the default ones depend on the target's depth, which only a "
            f"model from specdec.load tells. Add {_LAYER_IDS} to a copy."
        )
    return default_taps(target_layers)


def _naming(taps: int) -> Naming:
    modules = {
        **LLAMA.modules,
        "feature_norm": "layers.{}.hidden_norm",
        "fuse": "fc",
        "taps_norm": "input_norm",
        **{f"tap_{i}_norm": f"fc_norm.{i}" for i in range(taps)},
    }
    return dataclasses.replace(LLAMA, modules=modules, buffers=BUFFERS)


FORMAT = HeadFormat("an EAGLE-3 head", _recognises, _read)
