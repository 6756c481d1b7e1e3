"""The models and runs of experiments/cllm.py."""

from ml_collections import ConfigDict


def _llama(width: int, layers: int) -> dict:
    sizes = {"width": width, "layers": layers, "head_dim": width // 4, "mlp_width": width * 8 // 3}
    return sizes | {"heads": 4, "kv_heads": 4, "max_context": 128, "tied_head": True}


def _trainer(steps: int, rows: int, length: int, learning_rate: float, **more: float) -> dict:
    shape = {"steps": steps, "rows": rows, "length": length}
    return shape | {"optimizer": "muon", "learning_rate": learning_rate} | more


def _round(name: str, prompts: int, block: int, trainer: dict, **options: object) -> dict:
    states = {"prompts": prompts, "collect": {"block": block, "sliding": True}}
    return {"name": name, "options": options, "trainer": trainer} | states


def get_config() -> ConfigDict:
    later = {"states": 4, "next_token": 3, "labels": "reference"}
    brief = _trainer(4, 2, 128, 1e-3) | {"optimizer": "adamw"}
    return ConfigDict(
        {
            "prompts": {"train": 10_000, "validation": 400, "test": 400},
            "score_on": "test",
            "timed": 100,
            "max_new_tokens": 64,
            "block": 8,
            "model": _llama(192, 5),
            "base": _trainer(300, 12, 160, 3e-3, warmup=0.05, weight_decay=0.05),
            "rounds": (
                _round("first-round", 1024, 8, _trainer(160, 12, 128, 1.5e-3), states=2),
                _round("cllm", 2048, 8, _trainer(320, 10, 144, 2e-3), **later),
            ),
            "further": {
                "blocks": (2, 4, 8, 12, 16, 32),
                "temperatures": (1.0, 1.5),
                "hot": 1.5,
                "data": (16, 128),
                "draft": _llama(96, 2),
                "trainer": _trainer(300, 12, 160, 1e-2),
            },
            "quick": {
                "prompts": {"train": 16, "validation": 8, "test": 8},
                "timed": 3,
                # Too few to count as a loop, which is all that so short a run learns.
                "max_new_tokens": 8,
                "block": 4,
                "model": _llama(48, 1),
                "base": brief,
                "rounds": (_round("cllm", 8, 4, brief, watch=0),),
                "further": {
                    "blocks": (4,),
                    "temperatures": (1.5,),
                    "data": (4,),
                    "draft": _llama(24, 1),
                    "trainer": brief,
                },
            },
        }
    )
