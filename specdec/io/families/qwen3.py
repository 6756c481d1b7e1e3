"""Qwen3: a Llama that normalises each query and key."""

from specdec.io.blueprint import Blueprint
from specdec.io.families.common import blueprint
from specdec.io.families.fields import Fields
from specdec.io.families.llama import LLAMA, llama_like
from specdec.io.families.qwen2 import qwen_windows


def read(fields: Fields) -> Blueprint:
    bias = fields.flag("attention_bias", False)
    settings = llama_like(fields, context=32_768, head_dim=128)
    windows = qwen_windows(fields)
    return blueprint(
        LLAMA, settings, windows=windows, head_norms=True, qkv_bias=bias, out_bias=bias
    )
