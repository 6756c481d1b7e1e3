"""What the reproductions share. Each model is a checkpoint and its quantization."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

_SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct".format
_TINY = "<tiny>"  # The launcher puts a tiny random checkpoint in its place.
QUICK_PROMPTS = str(Path(__file__).with_name("quick_prompts.jsonl"))


def settings(quick: dict[str, Any], **full: Any) -> ConfigDict:
    """`--quick` lays the entry `quick` over the others."""
    shared = {
        "target": (_SMOLLM2("1.7B"), None),
        "middle": (_SMOLLM2("360M"), "int8"),
        "draft": (_SMOLLM2("135M"), "int8"),
        "prompts": "",
        "count": 6,
        "longest": 300,
        "max_new_tokens": 48,
    }
    small = {
        "target": (_TINY, None),
        "middle": (_TINY, "int8"),
        "draft": (_TINY, "int4"),
        "prompts": QUICK_PROMPTS,
        "count": 2,
        "max_new_tokens": 8,
    }
    return ConfigDict(shared | full | {"quick": small | quick})
