"""The settings of experiments/serving.py. Each model is a checkpoint and its quantization."""

from ml_collections import ConfigDict

_SMOLLM2 = "HuggingFaceTB/SmolLM2-{}-Instruct".format
_TINY = "<tiny bytes>"  # The launcher puts a tiny random checkpoint in its place.


def get_config() -> ConfigDict:
    quick = {
        "target": (_TINY, None),
        "soak_target": (_TINY, None),
        "batch_size": 2,
        "edit_prompts": 2,
        "edit_lines": (2, 2),
        "edit_tokens": 8,
        "edit_plain_tokens": 4,
        "edit_capacity": 512,
        "soak_method": "plain",
        "soak_requests": 40,
        "soak_phases": 2,
        "soak_prefix_gb": 0.001,
    }
    full = {
        "target": (_SMOLLM2("360M"), None),
        "soak_target": (_SMOLLM2("360M"), "int8"),
        "batch_size": 8,
        "schemas": "",  # JSONSchemaBench's folder `data`. Without it, one schema is built.
        "edit_prompts": 20,
        "edit_lines": (55, 65),
        "edit_tokens": 1024,
        "edit_plain_tokens": 64,
        "edit_capacity": 2048,
        "soak_method": "lookup",
        "soak_requests": 2000,
        "soak_phases": 5,
        "soak_prefix_gb": 0.25,
    }
    return ConfigDict(full | {"quick": quick})
