"""A space that is small enough to score whole."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "target": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
            "max_new_tokens": 64,
            "prompts": 6,
            "space": {
                "drafts": (
                    "HuggingFaceTB/SmolLM2-360M-Instruct",
                    "HuggingFaceTB/SmolLM2-135M-Instruct",
                ),
                "quantize": ("int8", "int4"),
                "lengths": (1, 2, 3, 4, 6, 8, 12),
                "nodes": (3, 5, 7, 11, 15),
                "confidences": (0.3, 0.5, 0.7, 0.9),
            },
            "evaluations": (100, 200, 600),
            "seeds": 20,
            "quick": {
                "target": "<tiny>",
                "max_new_tokens": 8,
                "prompts": 2,
                "space": {
                    "drafts": ("<tiny>",),
                    "quantize": ("int4",),
                    "lengths": (1, 2),
                    "nodes": (3,),
                    "confidences": (),
                },
                "evaluations": (3, 9),
                "seeds": 2,
            },
        }
    )
