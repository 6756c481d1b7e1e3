"""DFlash, DFlash 2 and DSpark, in the layouts of z-lab, DeepSpec, SpecForge and speculators.

The taps are each of `target_layer_ids` plus 1, or speculators' `aux_hidden_state_layer_ids`. A
block of B gives B draft tokens, but B - 1 in z-lab's layout and in speculators' without
`sample_from_anchor`. Each layout runs as in its makers' code: z-lab's heads get Gemma's scaled
embeddings and the last layer's state after the final norm, and speculators' count a window from the
block's start.
"""

import dataclasses
import re
from pathlib import Path
from typing import Any

from specdec.checkpoints.blueprint import Tensors
from specdec.checkpoints.families.common import ACTIVATIONS, plain_rope, read_sizes, read_windows
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.llama import LLAMA
from specdec.checkpoints.heads.blueprint import (
    HeadBlueprint,
    HeadFormat,
    architecture,
    read_taps,
    read_target_name,
)
from specdec.checkpoints.heads.configs import refuse_unknown
from specdec.checkpoints.heads.speculators import BUFFERS, common_entries, default_taps
from specdec.contracts.model import Model, ModelWrapper
from specdec.errors import SpecdecError
from specdec.models import Rope, Transformer, TransformerConfig
from specdec.models.heads.block import BlockHead
from specdec.models.heads.block_layers import Convolution, block_stack
from specdec.models.heads.draft_head import DraftHead, TargetSpec
from specdec.models.heads.transitions import MARKOV_TYPES, Transition

LONGEST_BLOCK = 64
_ARCHITECTURES = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",  # DeepSpec's DFlash heads too, which have no Markov head.
}
_OTHER_ATTENTION = {
    "attention sinks": r".*sink.*",
    "a fused qkv_proj": r".*\.qkv_proj\..*",
    "gated attention": r".*self_attn\.g(ate)?_proj\..*",
}

_MODULES = dict(LLAMA.modules) | {
    "fuse": "fc",
    "context_norm": "hidden_norm",
    "confidence": "confidence_head.proj",
    "attention_kernel": "layers.{}.attention_conv.base_kernel",
    "attention_kernel_terms": "layers.{}.attention_conv.kernel_projection",
    "mlp_kernel": "layers.{}.mlp_conv.base_kernel",
    "mlp_kernel_terms": "layers.{}.mlp_conv.kernel_projection",
}
_MARKOV = {"predecessors": "markov_head.markov_w1", "successors": "markov_head.markov_w2"}
_CODEBOOKS = {
    "predecessors": "candidate_selector.predecessor_codebook",
    "successors": "candidate_selector.successor_codebook",
}
_TRANSITIONS = {
    "vanilla": _MARKOV,
    "gated": _MARKOV | {"mixing": "markov_head.gate_proj"},
    "rnn": _MARKOV | {"mixing": "markov_head.joint_proj"},
    "selector": _CODEBOOKS | {"mixing": "candidate_selector.hidden_projection"},
}


@dataclasses.dataclass(frozen=True)
class _Blueprint(HeadBlueprint):
    calls_target: bool = False
    """Whether its makers run it through transformers' own modules, as z-lab does."""

    @classmethod
    def of(cls, head: BlockHead, calls_target: bool = False) -> "_Blueprint":
        kind = head.transition.kind if head.transition else "vanilla"
        naming = dataclasses.replace(
            LLAMA,
            modules=_MODULES | _TRANSITIONS[kind],
            bare=("attention_kernel", "mlp_kernel", *(_CODEBOOKS if kind == "selector" else ())),
            buffers=BUFFERS,
        )
        return cls(head, naming, calls_target)

    def adapt(self, tensors: Tensors) -> tuple[HeadBlueprint, Tensors]:
        # transformers' `save_pretrained` adds a suffix that the published codebooks lack.
        tensors = {re.sub(r"(?<=_codebook)\.weight$", "", k): v for k, v in tensors.items()}
        adapted, found = super().adapt(tensors)
        config = self.head.config
        kinds = [
            k for k, names in _OTHER_ATTENTION.items() if any(map(re.compile(names).match, found))
        ]
        queries = found.get("layers.0.self_attn.q_proj.weight")
        if queries and queries.shape == (2 * config.heads * config.head_dim, config.width):
            kinds.append("gated queries")
        if kinds:
            raise SpecdecError(
                f"Its layers have {kinds[0]}, which specdec does not implement for DFlash and "
                "DSpark. Use a head with plain Qwen3 layers."
            )
        if "confidence_head.proj.weight" not in found:  # It only helps to size a draft.
            adapted = adapted.with_head(confidence_inputs=0)
        return adapted, found

    def fitted(self, head: Any, target: Model) -> DraftHead:
        """transformers' embedding has Gemma's scale, and its last state has passed the norm."""
        while isinstance(target, ModelWrapper):
            target = target.model
        if not (self.calls_target and isinstance(target, Transformer)):
            return head
        if not head.has_embedding:
            scale = head.config.embedding_scale * target.config.embedding_scale
            head = dataclasses.replace(
                head, config=dataclasses.replace(head.config, embedding_scale=scale)
            )
        norm = target.weights(target.params).norm("final_norm")
        norms = tuple(norm if tap == target.config.layers else None for tap in head.taps)
        return dataclasses.replace(head, tap_norms=norms) if any(norms) else head


def _variant(config: dict[str, Any]) -> str | None:
    kind = config.get("speculators_model_type") or _ARCHITECTURES.get(architecture(config))
    return kind if kind in _ARCHITECTURES.values() else None


def _read(fields: Fields, target_layers: int | None) -> HeadBlueprint:
    names = ("speculators_model_type", "architectures")
    variant = _variant({name: fields.get(name) for name in names})
    own, slides = fields.section("dflash_config"), False

    def of(name: str) -> Fields:
        """Settings may lie in `dflash_config` or at the top."""
        fields.ignore(name)
        return fields if own.get(name) is None else own

    if of("projector_type").get("projector_type") is not None:
        variant = of("projector_type").choice("projector_type", {"dspark": "dspark"})
    of("attention_mode").choice("attention_mode", {"gqa": None, "mha": None}, "gqa")
    for name in ("rope_is_neox_style", "is_neox_style"):
        if not of(name).flag(name, True):
            raise of(name).unsupported(name, "true")

    def size(name: str, default: int | None = None, **limits: int) -> int:
        return of(name).size(name, default, **limits)

    def flag(name: str, default: bool) -> bool:
        return of(name).flag(name, default)

    def factor(name: str) -> float | None:
        return of(name).number(name) if of(name).get(name) else None

    if is_nested := bool(fields.get("speculators_model_type")):
        layer, depth = fields.section("transformer_layer_config"), None
        taps = read_taps(fields, "aux_hidden_state_layer_ids")
        if not taps and target_layers:
            taps = default_taps(target_layers)
        block = size("block_size", 8, high=LONGEST_BLOCK)
        causal = (False, not flag("sliding_window_non_causal", variant == "dflash2"))
    else:
        layer, depth = fields, fields.get("num_target_layers") and size("num_target_layers")
        taps = read_taps(of("target_layer_ids"), "target_layer_ids", offset=1)
        if not taps and (known := depth or target_layers):
            taps = spread_taps(fields.size("num_hidden_layers"), known)
        block = size("block_size", 16, high=LONGEST_BLOCK)
        # Unless a key decides for all layers, the sliding ones are causal.
        full, sliding = (flag("is_causal", flag("causal", usual)) for usual in (False, True))
        causal = (True, True) if flag("causal_head", False) else (full, sliding)
        if flag("use_swa", False) and "sliding_attention" not in (fields.get("layer_types") or ()):
            causal, slides = (causal[0], causal[0]), True
    if not taps:
        raise SpecdecError("It does not list the target's layers that the head reads. Add them.")

    config = _read_layers(layer, own, block, slides)
    if size("target_hidden_size", config.width) != config.width:
        raise of("target_hidden_size").unsupported("target_hidden_size", "equal to hidden_size")
    convolution = transition = None
    if variant == "dflash2":
        convolution = Convolution(size("conv_kernel_size", high=block), size("conv_group_size"))
        if config.width % convolution.group:
            raise of("conv_group_size").unsupported("conv_group_size", "a factor of hidden_size")
        candidates = size("selector_top_k", high=config.vocab_size)
        transition = Transition("selector", size("selector_rank"), candidates)
    elif rank := size("markov_rank", 256 * (variant == "dspark"), low=0):
        kinds = dict(zip(MARKOV_TYPES, MARKOV_TYPES, strict=True))
        kind = of("markov_head_type").choice("markov_head_type", kinds, "vanilla")
        transition = Transition(kind, rank)
    confidence_inputs = 0
    if flag("enable_confidence_head", variant == "dspark"):
        with_markov = transition and flag("confidence_head_with_markov", True)
        confidence_inputs = config.width + (transition.rank if transition and with_markov else 0)

    config = dataclasses.replace(
        config,
        embedding_scale=factor("input_embedding_scale") or 1.0,
        logit_cap=factor("final_logit_softcapping"),
        stack=block_stack(config, *causal, convolution, shares_window=is_nested),
    )
    head = BlockHead(
        {},
        config,
        taps=taps,
        target=TargetSpec(config.width, depth, read_target_name(fields)),
        block=block,
        mask_token=size("mask_token_id", low=0, high=config.vocab_size - 1),
        anchor_predicts=flag("sample_from_anchor", variant == "dspark"),
        transition=transition,
        confidence_inputs=confidence_inputs,
        logit_scale=factor("output_multiplier") or 1.0,
    )
    if head.length < 1:
        raise of("block_size").unsupported("block_size", "at least 2")
    for section in (fields, own):
        section.ignore("markov_head_type", "confidence_head_with_markov", "num_target_layers")
    for name in ("attention_sink_bias", "add_swa_attention_sink_bias"):
        if flag(name, False):
            raise of(name).unsupported(name, "false")
    layer.ignore("partial_rotary_factor", "attn_output_gate")  # Copied from a Qwen3.5 target.
    refuse_unknown(own, layer, fields)
    return _Blueprint.of(head, calls_target=not is_nested and variant != "dspark")


def spread_taps(count: int, target_layers: int) -> tuple[int, ...]:
    """DFlash's default: evenly from the second layer's output to that of the third from the end."""
    if count == 1:
        return (target_layers // 2 + 1,)
    return tuple(round(1 + i * (target_layers - 4) / (count - 1)) + 1 for i in range(count))


def _read_layers(fields: Fields, own: Fields, block: int, slides: bool) -> TransformerConfig:
    """Qwen3 layers, whatever the target's family. With `slides`, every one has a window."""
    window, is_on = None, fields.flag("use_sliding_window", True) or slides
    if own.get("swa_window_size"):
        window = own.size("swa_window_size", low=block)
    elif slides or (is_on and fields.get("sliding_window")):
        window = fields.size("sliding_window", low=block)
    fields.ignore("sliding_window")
    windows = read_windows(fields, window, lambda layer: False)
    bias = fields.flag("attention_bias", False)
    head_dim = 128 if fields.get("model_type") == "qwen3" else None
    return TransformerConfig(
        **read_sizes(fields, 32_768, head_dim=head_dim),
        rope=_read_rope(fields),
        windows=(window,) * len(windows) if slides else windows,
        activation=fields.choice("hidden_act", ACTIVATIONS, "silu"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        head_norms=True,
        qkv_bias=bias,
        out_bias=bias,
    )


def _read_rope(fields: Fields) -> Rope:
    """Qwen3 layers rotate whole heads by one position, whatever was copied from the target."""
    names = ("rope_theta", "max_position_embeddings", "rope_scaling", "rope_parameters")
    values = {name: fields.get(name) for name in names}
    for name, section in values.items():
        if isinstance(section, dict):
            values[name] = {k: v for k, v in section.items() if not re.match("partial|mrope", k)}
    return plain_rope(Fields(values))


def save_block_head(head: BlockHead, target_architectures: list[str], folder: Path) -> None:
    """Writes a head that `training.DSpark` made, in the layout of speculators."""
    config, transition = head.config, head.transition
    algorithm = "dspark" if transition or head.confidence_inputs else "dflash"
    entries = common_entries(head, algorithm, head.length, target_architectures, model_type="qwen3")
    entries |= {
        "architectures": ["DSparkDraftModel" if algorithm == "dspark" else "DFlashDraftModel"],
        "aux_hidden_state_layer_ids": list(head.taps),
        "block_size": head.block,
        "mask_token_id": head.mask_token,
        "sample_from_anchor": head.anchor_predicts,
    }
    if algorithm == "dspark":
        entries |= {
            "markov_rank": transition.rank if transition else 0,
            "markov_head_type": transition.kind if transition else "vanilla",
            "enable_confidence_head": head.confidence_inputs > 0,
            "confidence_head_with_markov": head.confidence_inputs > config.width,
        }
    _Blueprint.of(head).save(entries, folder)


FORMAT = HeadFormat("a DFlash or DSpark head", lambda config: bool(_variant(config)), _read)
