"""The settings of experiments/questions.py."""

import runpy
from pathlib import Path

from ml_collections import ConfigDict

_SHARED = runpy.run_path(str(Path(__file__).with_name("reproductions.py")))


def get_config() -> ConfigDict:
    return _SHARED["settings"](
        count=4,
        small_target=("HuggingFaceTB/SmolLM2-360M-Instruct", "int8"),
        dear_draft=("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        tiny=("EleutherAI/pythia-70m", "int8"),
        temperatures=(0.3, 0.7, 1.0, 1.3),
        chain_lengths=(3, 5),
        tree_nodes=(4, 8),
        losing_lengths=(1, 3, 6),
        batch_sizes=(1, 2, 4, 8),
        batch_lengths=(1, 3),
        batch_tokens=24,
        longest_in_batches=80,
        driven_rounds=4,
        driven_turns=12,
        quick={
            "small_target": ("<tiny>", None),
            "dear_draft": ("<tiny>", "int4"),
            "tiny": ("<tiny>", None),
            "temperatures": (0.5, 1.0),
            "chain_lengths": (4,),
            "tree_nodes": (4,),
            "losing_lengths": (4,),
            "batch_sizes": (1, 2),
            "batch_lengths": (4,),
            "batch_tokens": 8,
            "driven_turns": 2,
        },
    )
