"""The model and the sample sizes of experiments/memory.py."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "target": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "int16"),
            "max_new_tokens": 128,
            "plain_tokens": 16,
            "warming_tokens": 224,
            "warming_batch": 16,
            "compared": ("spec_bench", "gsm8k"),  # With drafters that keep nothing.
            "per_category": 3,
            "gsm8k_earlier": 300,
            "gsm8k_timed": 20,
            "spider_prompt": "Tables: {schema}\n\nWrite an SQL query that answers: {question}",
            "spider_earlier": 0,
            "spider_timed": 60,
            "repeated": 6,
            "fit_steps": 4000,
            "quick": {
                "target": ("<tiny>", "int16"),
                **dict.fromkeys(("max_new_tokens", "plain_tokens", "warming_tokens"), 8),
                **dict.fromkeys(("warming_batch", "per_category", "repeated"), 1),
                **dict.fromkeys(("gsm8k_earlier", "gsm8k_timed", "spider_timed"), 2),
                "spider_prompt": "Count.",
                "fit_steps": 20,
            },
        }
    )
