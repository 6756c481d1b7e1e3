"""Qwen2 and Qwen2.5: a Llama with biases on queries, keys and values."""

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import blueprint, read_window, read_windows
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gguf_names import GgufNames
from specdec.checkpoints.families.llama import LLAMA, llama_like


def read(fields: Fields) -> Blueprint:
    settings = llama_like(fields, context=32_768)
    return blueprint(LLAMA, settings, windows=qwen_windows(fields), qkv_bias=True)


def qwen_windows(fields: Fields) -> tuple[int | None, ...]:
    fields.ignore("sliding_window")
    window = read_window(fields) if fields.flag("use_sliding_window", False) else None
    first = fields.size("max_window_layers", 28, low=0)
    return read_windows(fields, window, lambda i: i >= first)


GGUF = GgufNames("qwen2")
