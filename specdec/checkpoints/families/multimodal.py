"""Finds the text model inside a checkpoint that also holds vision or audio towers."""

import re
from collections.abc import Collection
from typing import Any

from specdec.checkpoints.families.fields import Fields

MULTIMODAL = {
    "gemma3": "gemma3_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
}
"""The `model_type` of the text model, by that of the whole checkpoint."""

_OUTER_FIELDS = ("eos_token_id", "bos_token_id", "pad_token_id", "quantization_config", "auto_map")
# Some versions of transformers 5 repeat the prefix on saving, and put the vision tower under it.
_TEXT_PREFIX = re.compile(r"(model\.)?(language_model\.)++(model\.)?(?!visual\.)")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config.json that the text model would have alone. Any other config stays as it is."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in MULTIMODAL:
        return config
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        raise Fields(config).unsupported("text_config", "an object")
    text = inner | {name: config[name] for name in _OUTER_FIELDS if config.get(name) is not None}
    # Either level may tie the head. A head that is stored and differs is used all the same.
    if not text.get("tie_word_embeddings") and config.get("tie_word_embeddings") is not None:
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
    if isinstance(classes := config.get("architectures"), list):
        text["architectures"] = [
            str(name).replace("ForConditionalGeneration", "ForCausalLM") for name in classes
        ]
    return text | {"model_type": MULTIMODAL[kind]}


def text_names(names: Collection[str]) -> dict[str, str]:
    """Selects the text model's tensors, and names them as in a checkpoint of that model alone.

    Towers, projectors and multi-token prediction heads (`mtp.*`) are left out.
    """
    selected = {}
    for name in names:
        if prefix := _TEXT_PREFIX.match(name):
            rest = name[prefix.end() :]
            selected[name] = rest if rest.startswith("lm_head.") else f"model.{rest}"
    if selected:
        return selected | {name: name for name in names if name.startswith("lm_head.")}
    return {name: name for name in names if not name.startswith("mtp.")}
