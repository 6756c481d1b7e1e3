"""The settings of experiments/peers.py. With `:gguf`, all decode one GGUF file plainly."""

from ml_collections import ConfigDict

_IK_COPIES = "--spec-type ngram-mod:n_max=15,n_min=2,ngram_size_n=8"
_COPIES = "--spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 2 --spec-ngram-mod-n-max 15"


def _ik_draft(length: int, confidence: float) -> str:
    return f"{_IK_COPIES} -md {{draft}} --spec-type draft:n_max={length},p_min={confidence}"


def _draft(length: int, confidence: float) -> str:
    sizes = f"--spec-draft-n-max {length} --spec-draft-p-min {confidence}"
    return f"--spec-type ngram-mod,draft-simple {_COPIES} -md {{draft}} {sizes}"


def get_config(variant: str = "") -> ConfigDict:
    config = {
        "target": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "draft": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "method": "auto",
        "max_new_tokens": 256,
        # llama.cpp's other filters are on by default.
        "sampling": {"temperature": 0.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "seed": 0},
        "widths": {
            # With bfloat16 instructions, BF16 is at least as fast as F16.
            "int16": {"quantize": "int16", "gguf": "BF16"},
            "int8": {"quantize": "int8", "gguf": "Q8_0"},
            "int4": {"quantize": "int4", "gguf": "Q4_0"},
        },
        "peers": {
            "ik_llama": {
                "always": "-fa on -rtr",
                "trials": [_IK_COPIES, _ik_draft(3, 0), _ik_draft(4, 0.4), _ik_draft(7, 0.6)],
                "batch_trials": [""],  # It speculates only for a single client.
            },
            "llama": {
                "always": "-fa on",
                "trials": [f"--spec-type ngram-mod {_COPIES}", _draft(3, 0), _draft(7, 0.6)],
                "batch_trials": ["", f"--spec-type ngram-mod {_COPIES}"],
            },
        },
        "trial_turns": 4,
        "trial_tokens": 48,
        "longest_trial": 128,
        "quick": {
            "target": "<tiny>",
            "draft": "",
            "method": "plain",
            "max_new_tokens": 8,
            "trial_turns": 1,
        },
    }
    if variant == "gguf":
        files = {kind: {"gguf": kind} for kind in ("Q4_0", "Q4_K_M")}
        config |= {"draft": "", "method": "plain", "widths": files}
        for peer in config["peers"].values():
            peer["trials"] = peer["batch_trials"] = [""]
    elif variant:
        raise ValueError(f"The only variant is gguf, not {variant!r}.")
    return ConfigDict(config)
