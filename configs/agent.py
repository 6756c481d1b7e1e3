"""The settings of experiments/agent.py. Each kind of `flags` is for `specdec serve`."""

from ml_collections import ConfigDict

_SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct".format
_TINY = "<tiny bytes>"  # The launcher puts a tiny random checkpoint in its place.


def get_config() -> ConfigDict:
    unset = {"quantize": None, "sampling": None}
    quick = {
        "flags": {"target": _TINY, "draft": _TINY},
        "turns": 3,
        "last_prompt": 400,
        "max_tokens": 4,
        "long_prompt": 250,
        "soak_flags": {"target": _TINY, "quantize": None, "method": "plain"},
        "soak_requests": 8,
        "soak_phases": 2,
        "soak_tokens": (6, 20),
        "tools_flags": {"target": "<tiny scripted>", "method": "plain"} | unset,
        "reasoned_answer": "high_water",  # Its script has no other.
    }
    full = {
        "flags": {"target": _SMOLLM2("360M"), "quantize": "int8", "draft": _SMOLLM2("135M")},
        "turns": 6,
        "last_prompt": 2700,  # Tokens, as are the next two.
        "max_tokens": 4096,
        "long_prompt": 2040,
        "soak_flags": {"target": _SMOLLM2("135M"), "quantize": "int8", "method": "auto"},
        "soak_clients": 8,
        "soak_requests": 2000,
        "soak_phases": 10,
        "soak_tokens": (60, 200),  # The shortest and the longest answer.
        "tools_flags": {
            "target": "HuggingFaceTB/SmolLM3-3B",
            "quantize": "int8",
            "method": "auto",
            "batch_size": 1,
            "sampling": "checkpoint",
            "seed": 0,
            "max_new_tokens": 1024,
        },
        "tools_clients": ("openai", "pydantic-ai", "LangChain"),
        "reasoned_answer": "42",
    }
    return ConfigDict(full | {"quick": quick})
