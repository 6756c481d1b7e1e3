"""What each layer knows, and which layers a model can do without."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict

_settings = runpy.run_path(str(Path(__file__).with_name("reproductions.py")))["settings"]


def get_config() -> ConfigDict:
    return _settings(
        longest=120,
        skipped=4,
        shortlist=4,
        lens_model="openai-community/gpt2",
        lens_texts=(52, 16),  # The longest prompts, as plain text: to train on, and to test on.
        lens_tokens=64,
        lens={"steps": 52, "rows": 1, "length": 64, "learning_rate": 5e-4},
        quick={
            "skipped": 1,
            "lens_model": "<tiny>",
            "lens_texts": (2, 2),
            "lens_tokens": 8,
            "lens": {"steps": 2, "length": 8},
        },
    )
