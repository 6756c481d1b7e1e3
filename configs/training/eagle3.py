"""An EAGLE-3 head for --draft, on the model's own answers. A starting point."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "objective": "eagle3",
            "options": {"depth": 3, "is_own_text": True},
            "text": "model",
            "collect": {"max_new_tokens": 128},
            "vocabulary": 2048,
            "record": True,
            "trainer": {
                "steps": 600,
                "rows": 2,
                "length": 512,
                "optimizer": "muon",
                "learning_rate": 0.003,
                "dtype": "bfloat16",  # On a CPU without its instructions, float32 is faster.
            },
        }
    )
