"""The supported architectures. Each has a file that reads its config and names its tensors."""

import re
from collections.abc import Callable
from typing import Any

from specdec.checkpoints.blueprint import Blueprint, quantized_elsewhere
from specdec.checkpoints.families import (
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    jamba,
    llama,
    mamba,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
    t5,
    whisper,
)
from specdec.checkpoints.families.common import ignore_neutral
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.multimodal import MULTIMODAL, text_config
from specdec.checkpoints.quantized import Scheme, read_scheme
from specdec.errors import SpecdecError

FAMILIES: dict[str, Callable[[Fields], Blueprint]] = {
    "llama": llama.read,
    "mistral": mistral.read,
    "mixtral": mixtral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_moe": qwen3_moe.read,
    "qwen3_5_text": qwen3_5.read,
    "qwen3_5_moe_text": qwen3_5_moe.read,
    "qwen3_next": qwen3_5_moe.read_next,
    "gemma2": gemma2.read,
    "gemma3_text": gemma3.read,
    "phi3": phi3.read,
    "smollm3": smollm3.read,
    "gemma4_text": gemma4.read,
    "gemma4_unified_text": gemma4.read_unified,
    "gpt2": gpt2.read,
    "gpt_neox": gpt_neox.read,
    "gpt_oss": gpt_oss.read,
    "mamba": mamba.read,
    "jamba": jamba.read,
}
"""By the `model_type` of config.json."""
ENCODER_DECODERS: dict[str, Callable[[Fields], Blueprint]] = {
    "t5": t5.read,
    "whisper": whisper.read,
}
GGUF_FAMILIES = {
    "llama": (llama.GGUF, mixtral.GGUF),
    "qwen2": (qwen2.GGUF,),
    "qwen3": (qwen3.GGUF,),
    "qwen3moe": (qwen3_moe.GGUF,),
    "gemma3": (gemma3.GGUF,),
    "phi3": (phi3.GGUF,),
    "smollm3": (smollm3.GGUF,),
}
"""By `general.architecture`. Of two, the second is for files with experts."""


def read_blueprint(config: dict[str, Any]) -> Blueprint:
    """The text model that the content of config.json describes.

    A family with a scheme of quantization of its own says so by reading `quantization_config`.
    """
    fields = Fields(text_config(config))
    readers = FAMILIES | ENCODER_DECODERS
    supported = f"The supported model types are {', '.join([*readers, *MULTIMODAL])}."
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in readers:
        raise SpecdecError(f"The model_type {kind!r:.60} is not supported. {supported}")
    classes = str(fields.get("architectures", ""))
    if kind in ENCODER_DECODERS:
        if classes and not re.search("ForConditionalGeneration|WithLMHead", classes):
            raise SpecdecError(
                f"This is not a whole encoder-decoder model ({classes:.100}). Use one that "
                "generates text."
            )
    elif ("For" in classes and "ForCausalLM" not in classes) or not fields.flag("is_causal", True):
        raise SpecdecError(
            f"This is not a causal language model ({classes:.100}). Use one that generates text."
        )
    own_code = str(fields.get("auto_map")).lower()
    # Jamba, Phi-3 and others were published with a copy of the code that transformers took in.
    taken_in = f"modeling_{kind}.{kind.replace('_', '')}forcausallm"
    if "automodel" in own_code and taken_in not in own_code:
        raise SpecdecError(
            f"auto_map names the checkpoint's own code, which is never run. {supported} If the "
            "model is a plain one of these, delete auto_map from a copy."
        )
    blueprint = readers[kind](fields)
    if read_scheme(fields.unread().get("quantization_config")):
        fields.ignore("quantization_config")
    for name in ("quantization_config", "quantization", "compression_config"):
        if name in fields.unread():
            raise SpecdecError(f"{quantized_elsewhere(f'it has a {name}')} {supported}")
    ignore_neutral(fields)
    fields.refuse_unread()
    return blueprint


def scheme_of(config: dict[str, Any]) -> Scheme | None:
    """How the checkpoint with this config.json was quantized, unless its family reads that."""
    return read_scheme(text_config(config).get("quantization_config"))
