"""LLaMA2-7B on GSM8K. NOT RUN: see cllm_7b.py, which has the rest of the setting."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("cllm_7b.py")))["get_config"]()
    config.prompt = "Question:\n{question}\nAnswer:\n"
    return config
