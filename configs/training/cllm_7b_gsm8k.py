"""LLaMA2-7B on GSM8K. Run only on a tiny model. cllm_7b.py has the rest."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("cllm_7b.py")))["get_config"]()
    config.prompt = "Question:\n{question}\nAnswer:\n"
    return config
