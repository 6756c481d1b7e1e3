"""A DSpark head for --draft, on the model's own answers. A starting point."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "objective": "dspark",
            "text": "model",
            "collect": {"max_new_tokens": 128},
            "trainer": {"steps": 200, "rows": 1, "length": 512, "learning_rate": 0.0006},
        }
    )
