"""The settings of experiments/leviathan.py."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict

_SHARED = runpy.run_path(str(Path(__file__).with_name("reproductions.py")))


def get_config() -> ConfigDict:
    return _SHARED["settings"](
        table_1=((0.6, 2), (0.7, 3), (0.8, 2), (0.8, 5), (0.9, 2), (0.9, 10)),
        coin_rows=64,
        coin_tokens=2000,
        lengths=(4, 3),  # Of the small draft, and of the middle one.
        leniences=(1.0, 0.5, 0.3, 0.1),
        quick={"table_1": ((0.6, 2), (0.9, 2)), "coin_tokens": 200, "leniences": (1.0, 0.1)},
    )
