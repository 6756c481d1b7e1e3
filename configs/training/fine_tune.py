"""A LoRA fine-tune of SmolLM2-135M on a file of prompts and answers. A starting point."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "objective": "next_token",
            "options": {"lora": 16},
            "trainer": {"steps": 200, "rows": 1, "length": 512, "learning_rate": 0.001},
        }
    )
