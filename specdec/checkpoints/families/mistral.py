"""Mistral: a Llama with a sliding window."""

from specdec.checkpoints.blueprint import Blueprint
from specdec.checkpoints.families.common import blueprint, read_window
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.llama import LLAMA, llama_like


def read(fields: Fields) -> Blueprint:
    settings = llama_like(fields, context=131_072, kv_heads=8)
    return blueprint(LLAMA, settings, windows=(read_window(fields),))
