"""DeepSeek-Coder-7B on Spider. NOT RUN: see cllm_7b.py, which has the rest of the setting."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("cllm_7b.py")))["get_config"]()
    config.model = "deepseek-ai/deepseek-coder-7b-instruct-v1.5"
    config.prompt, config.answer = "Tables: {schema}\nWrite SQL for: {question}", "{query}"
    config.trainer.steps = 500
    return config
