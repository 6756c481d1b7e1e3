"""The methods of experiments/peers.py, named ENGINE/BITS/METHOD.

The peers' settings won short trials on two Zen 5 cores, on prompts outside the benchmark.
"""

from ml_collections import ConfigDict


def _specdec(bits: int, **weights: str) -> list[tuple[str, dict]]:
    return [(f"specdec/{bits}/{name}", {"method": name, **weights}) for name in ("plain", "auto")]


def _llama(bits: int, plain: str, verifying: str, confidence: float) -> list[tuple[str, dict]]:
    common = {"weights": verifying, "options": {"flash_attn": True}}
    methods = {
        "plain": {"weights": plain},
        "lookup": {"lookup": {"num_pred_tokens": 3, "max_ngram_size": 3}},
        "draft": {"draft": {"weights": "Q8_0", "length": 8, "confidence": confidence}},
    }
    return [(f"llama.cpp/{bits}/{name}", common | own) for name, own in methods.items()]


def _transformers(bits: int, weights: str) -> list[tuple[str, dict]]:
    common = {"weights": weights, "attention": "sdpa"}
    drafting = {"num_assistant_tokens": 4, "assistant_confidence_threshold": 0}
    methods = {
        "plain": {},
        "lookup": {"options": {"prompt_lookup_num_tokens": 3}},
        "assisted": {"draft": {"weights": "bfloat16", "options": drafting}},
    }
    return [(f"transformers/{bits}/{name}", common | own) for name, own in methods.items()]


def _quick() -> dict:
    """The tiny checkpoint is in float32, in which every engine should give the same tokens."""
    return {
        "target": "<tiny>",
        "draft": "<tiny>",
        "max_new_tokens": 12,
        "contestants": [
            ("specdec/32/plain", {"method": "plain"}),
            ("specdec/32/draft", {"method": "draft", "length": 4}),
            *_llama(32, plain="F32", verifying="F32", confidence=0.5),
            *_transformers(32, "float32"),
        ],
        "reference": "specdec/32/plain",
        "prefill_tokens": 16,
        "prefill": [
            ("specdec/32/prefill", {"method": "plain"}),
            ("llama.cpp/32/prefill", {"weights": "F32", "options": {}}),
        ],
        "ratios": [("specdec/32/*", ["llama.cpp/32/*", "transformers/32/*"], 1.0)],
    }


def get_config() -> ConfigDict:
    peers = ["llama.cpp/16/*", "transformers/16/*"]
    return ConfigDict(
        {
            "target": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
            "draft": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "max_new_tokens": 96,
            "contestants": [
                *_specdec(16),
                ("specdec/16/draft", {"method": "draft", "length": 4}),
                # At 16 bits a step costs the same in both types, and BF16 reads many tokens faster.
                *_llama(16, plain="F16", verifying="BF16", confidence=0.5),
                *_transformers(16, "bfloat16"),
                *_specdec(8, quantize="int8"),
                *_llama(8, plain="Q8_0", verifying="Q8_0", confidence=0.75),
                *_transformers(8, "int8"),
            ],
            "reference": "specdec/16/plain",
            "prefill_tokens": 512,
            "prefill_repeats": 2,
            "prefill": [
                ("specdec/16/prefill", {"method": "plain"}),
                ("llama.cpp/16/prefill", {"weights": "F16", "options": {"flash_attn": True}}),
                ("llama.cpp/bf16/prefill", {"weights": "BF16", "options": {"flash_attn": True}}),
            ],
            # The fastest that matches the first pattern, against the fastest of the others.
            "ratios": [
                ("specdec/16/plain", ["llama.cpp/16/plain"], 1.15),
                ("specdec/16/draft", ["specdec/16/plain"], 2.0),
                ("specdec/16/*", ["specdec/16/plain"], 2.4),
                ("specdec/16/*", ["llama.cpp/16/plain"], 2.8),
                ("specdec/16/*", peers, 2.0),
                ("specdec/8/*", ["llama.cpp/8/plain"], 1.7),
                ("specdec/8/*", ["llama.cpp/8/*", "transformers/8/*"], 1.0),
                ("specdec/16/prefill", ["llama.cpp/16/prefill"], 1.0),
            ],
            "quick": _quick(),
        }
    )
