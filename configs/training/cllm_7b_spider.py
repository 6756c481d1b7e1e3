"""DeepSeek-Coder-7B on Spider. Run only on a tiny model. cllm_7b.py has the rest."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("cllm_7b.py")))["get_config"]()
    config.model = "deepseek-ai/deepseek-coder-7b-instruct-v1.5"
    config.prompt, config.answer = "Tables: {schema}\nWrite SQL for: {question}", "{query}"
    config.trainer.steps = 500
    return config
