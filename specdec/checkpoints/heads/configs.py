"""Holds a head's config to account, since a misread head only lowers acceptance, unnoticed."""

import re
from typing import Any

from specdec.checkpoints.blueprint import Tensors
from specdec.checkpoints.families.fields import Fields

_BOOKKEEPING = r"""_.* .*_version architectures auto_map model_type (torch_)?dtype use_cache
.*_token_ids? target_model_.* tokenizer_class speculators_config specdec_trained_for"""
_OF_TRAINING = r""".*dropout .*pdrop .*loss.* initializer_range pretraining_tp ttt_length
(num|max)_anchors confidence_head_alpha embed_requires_grad gradient_checkpointing"""
_SHOWN_BY_TENSORS = """tie_word_embeddings draft_vocab_size draft_num_hidden_layers attention_bias
mlp_bias"""
# Trainers start from a copy of the target's config, of which the head's layers use only a part.
_OF_TARGETS = r"""max_window_layers initial_context_length original_max_position_embeddings
full_attention_interval linear_(conv|key|value|num)_.* mamba_.* mtp_.* moe_.* .*experts.*
shared_expert_.* router_.* norm_topk_prob decoder_sparse_step mlp_only_layers is_llama_config"""
# What transformers 4 wrote into every config.
_OF_TRANSFORMERS = r"""output_(attentions|hidden_states|scores|router_logits) return_dict.*
torchscript use_bfloat16 pruned_heads id2label label2id is_(encoder_)?decoder add_cross_attention
tie_encoder_decoder chunk_size_feed_forward (max|min)_length do_sample early_stopping temperature
num_(beams|beam_groups|return_sequences) top_[kp] typical_p .*_penalty .*no_repeat_ngram_size
remove_invalid_values"""
_GROUPS = _BOOKKEEPING, _OF_TRAINING, _SHOWN_BY_TENSORS, _OF_TARGETS, _OF_TRANSFORMERS
_INERT = re.compile("|".join(" ".join(_GROUPS).split()))
_LAYER = re.compile(r"(?:model\.)?(?:layers\.(\d+)|midlayer)\.(.+)")


def refuse_unknown(*sections: Fields) -> None:
    """Every key that was not read must be known to have no effect on a head."""
    for fields in sections:
        fields.refuse_all_but(_INERT.fullmatch)


def with_stored_sizes(config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """`config`, with what the tensors settle. Configs often keep such numbers from the target."""
    nested = next((x for x in ("transformer_layer_config", "text_config") if x in config), None)
    layers = config[nested] if nested else config
    found = [(part, tensors[name].shape) for name in tensors if (part := _LAYER.fullmatch(name))]
    if not found or not isinstance(layers, dict):
        return config
    depth = 1 + max(int(part[1] or 0) for part, _ in found)
    first = {part[2]: shape for part, shape in found if not int(part[1] or 0) and shape}
    own: dict[str, Any] = {"num_hidden_layers": depth}
    own["attention_bias"] = "self_attn.q_proj.bias" in first
    kinds = layers.get("layer_types")
    if isinstance(kinds, list) and kinds and kinds.count(kinds[0]) == len(kinds):
        own["layer_types"] = kinds[:1] * depth
    if shape := first.get("mlp.up_proj.weight"):
        own["intermediate_size"] = shape[0]
    heads, queries = layers.get("num_attention_heads"), first.get("self_attn.q_proj.weight")
    if layers.get("head_dim") is None and nested != "text_config" and queries and heads:
        own["head_dim"] = queries[0] // heads
    return config | ({nested: layers | own} if nested else own)
