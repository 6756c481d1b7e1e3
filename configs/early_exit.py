"""The settings of experiments/early_exit.py.

An entry of `race` is a method to time: its label, its flags of the command, and its thresholds.
"""

import runpy
from pathlib import Path

from ml_collections import ConfigDict

_settings = runpy.run_path(str(Path(__file__).with_name("reproductions.py")))["settings"]


def _confirm(policy: str, layer: int, heads: str | None = None) -> dict:
    return {"method": "confirm", "exit_policy": policy, "exit_layers": [layer], "heads": heads}


def _calm(policy: str, **more: object) -> dict:
    return {"method": "calm", "exit_policy": policy, "exit_layers": [2, 3, 4, 6]} | more


def get_config() -> ConfigDict:
    shape = {"heads": 4, "kv_heads": 2, "max_context": 128, "tied_head": True}
    pretraining = {"length": 160, "scored": 112, "learning_rate": 3e-3, "warmup": 0.05}
    adaptive = _calm("margin", method="self", exit_threshold=0.9, length=[8])
    return _settings(
        splits=(80, 16, 32),  # Prompts to train on, to choose settings on, and to test on.
        recorded_tokens=128,
        batch_size=16,
        layers=(0, 2, 6, 12, 18, 22),
        lens_layers=(2, 6, 12, 18),
        lens={"steps": 12, "rows": 1, "length": 128, "learning_rate": 1e-4},
        probe={"steps": 120, "rows": 1, "length": 256},
        probe_rates=(3e-4, 1.5e-3, 8e-3),
        count=4,
        race=(
            ("exact: draft of 4", {"method": "draft", "length": [4]}, ()),
            ("exact: own int4 copy", {"method": "self", "draft_quantize": ["int4"]}, ()),
            ("draft's confidence alone", _confirm("draft", 0), (0.9, 0.6, 0.3)),
            ("probe after 2 layers", _confirm("probe", 2, "probe"), (0.9, 0.6, 0.3)),
            ("probe after 12 layers", _confirm("probe", 12, "probe"), (0.9, 0.6)),
            ("logit lens after 2 layers", _confirm("lens", 2), (0.01,)),
            ("CALM after 18 or 22 layers", _calm("margin", exit_layers=[18, 22]), (0.9,)),
        ),
        small_model={"width": 192, "layers": 12, "head_dim": 48, "mlp_width": 512} | shape,
        small_training={"steps": 300, "rows": 12, "optimizer": "muon", "weight_decay": 0.05}
        | pretraining,
        small_checkpoint="",  # A folder to use instead of training that model.
        small_loss={"dropout": 0.1, "growth": 0.0},
        small_heads={"steps": 150, "rows": 1, "length": 128, "learning_rate": 1e-2},
        small_splits=(10_000, 200, 200),  # To train on, to calibrate on, and to test on.
        small_timed=100,
        tolerance=0.05,
        thresholds=(0.95, 0.8),
        small_race=(
            ("CALM margin, queue", _calm("margin")),
            ("CALM margin, fill", _calm("margin", exit_queue=0)),
            ("CALM cosine", _calm("cosine")),
            ("CALM classifier", _calm("classifier", heads="classifier")),
            ("converged", _calm("converged")),
            ("PonderNet", _calm("ponder", heads="ponder")),
            ("exact: first 3 layers", {"method": "self", "exit_layers": [3], "length": [8]}),
            ("exact: exiting draft", adaptive),
        ),
        quick={
            "splits": (2, 1, 1),
            "recorded_tokens": 32,
            "batch_size": 1,
            "layers": (1,),
            "lens_layers": (1,),
            "lens": {"steps": 2, "length": 8},
            "probe": {"steps": 2, "length": 8},
            "probe_rates": (1e-3,),
            "count": 1,
            "race": (("probe", _confirm("probe", 1, "probe"), (0.9, 0.5)),),
            "small_model": {"width": 32, "layers": 2, "head_dim": 8, "mlp_width": 32},
            "small_training": {"steps": 2, "rows": 1, "optimizer": "adamw"},
            "small_splits": (8, 5, 3),
            "small_timed": 3,
            "tolerance": 0.5,
            "thresholds": (0.9,),
            "small_race": (("CALM", _calm("margin", exit_layers=[1])),),
        },
    )
