"""The settings of experiments/chen.py."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict

_SHARED = runpy.run_path(str(Path(__file__).with_name("reproductions.py")))


def get_config() -> ConfigDict:
    return _SHARED["settings"](
        code="",
        count=3,
        longest=1700,
        max_new_tokens=64,
        lengths=(1, 2, 4, 7),
        tested_tokens=128,
        quick={"code": _SHARED["QUICK_PROMPTS"], "lengths": (4,), "tested_tokens": 8},
    )
