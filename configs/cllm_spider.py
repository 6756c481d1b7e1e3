"""The runs of experiments/cllm_spider.py."""

from ml_collections import ConfigDict

_RANK, _BLOCK = 32, 4


def _trainer(steps: int, together: int, learning_rate: float) -> dict:
    shape = {"steps": steps, "rows": 1, "length": 512, "scored": 256, "together": together}
    optimizer = {"optimizer": "muon", "learning_rate": learning_rate, "warmup": 0.05}
    return shape | optimizer | {"checkpoint_every": 25}


def _round(name: str, prompts: int, trainer: dict, **options: object) -> dict:
    states = {"prompts": prompts, "collect": {"block": _BLOCK, "sliding": True}}
    options = {"states": 4, "lora": _RANK} | options
    return {"name": name, "options": options, "trainer": trainer} | states


def get_config() -> ConfigDict:
    brief = _trainer(4, 1, 1e-3) | {"length": 128, "scored": 128, "optimizer": "adamw"}
    return ConfigDict(
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "prompt": "Tables: {schema}\nWrite SQL for: {question}",
            "held_out_every": 5,
            "timed": 24,
            "max_new_tokens": 160,
            "block": _BLOCK,
            "lora": _RANK,
            "base": _trainer(120, 7, 5e-3),
            "longest_tuned": 200,
            "rounds": (
                _round("first-round", 192, _trainer(100, 8, 8e-3)),
                _round("cllm", 160, _trainer(75, 8, 2e-3), next_token=3, labels="reference"),
            ),
            "stand_in": {"prompts": 0, "model": {"width": 64, "layers": 1, "max_context": 128}},
            "quick": {
                "stand_in": {"prompts": 40},
                "timed": 3,
                # Too few to count as a loop, which is all that so short a run learns.
                "max_new_tokens": 8,
                "base": brief,
                "rounds": (_round("cllm", 8, brief, watch=0),),
            },
        }
    )
