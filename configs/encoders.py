"""The settings of experiments/encoders.py."""

from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "prompts": "",
            "t5": "google/flan-t5-base",
            "t5_drafts": ("google/flan-t5-small", "google-t5/t5-small"),
            "whisper": "openai/whisper-small",
            "whisper_draft": "openai/whisper-tiny",
            "words": 100,  # Longer sources are cut, since every method runs the encoder anew.
            # Table 2.
            "count": 30,
            "max_new_tokens": 24,
            "temperatures": (0, 1),
            "length": 3,
            # Speeds.
            "setups": (
                "specdec float32 plain",
                "specdec float32 auto",
                "specdec bfloat16 auto",
                "transformers float32 plain",
                "transformers bfloat16 plain",
                "transformers bfloat16 draft",
                "transformers bfloat16 lookup",
            ),
            "speed_count": 3,  # Of each task.
            "speed_tokens": 40,
            "clips": 3,
            "sentences_in_a_clip": 2,
            "quick": {
                "prompts": str(Path(__file__).with_name("quick_sources.jsonl")),
                "t5": "<tiny t5>",
                "t5_drafts": ("<tiny t5>",),
                "whisper": "<tiny whisper>",
                "whisper_draft": "<tiny whisper>",
                "count": 2,
                "max_new_tokens": 12,
                "temperatures": (0,),
                "setups": (
                    "specdec float32 plain",
                    "transformers float32 plain",
                    "transformers float32 draft",
                ),
                "speed_count": 1,
                "speed_tokens": 12,
                "clips": 2,
                "sentences_in_a_clip": 1,
            },
        }
    )
