"""Qwen3: a Llama that normalises each query and key."""

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import blueprint
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gguf_names import GgufNames
from specdec.checkpoints.families.llama import LLAMA, llama_like
from specdec.checkpoints.families.qwen2 import qwen_windows


def read(fields: Fields) -> Blueprint:
    bias = fields.flag("attention_bias", False)
    settings = llama_like(fields, context=32_768, head_dim=128)
    windows = qwen_windows(fields)
    return blueprint(
        LLAMA, settings, windows=windows, head_norms=True, qkv_bias=bias, out_bias=bias
    )


GGUF = GgufNames("qwen3")
