"""The runs of experiments/trained_methods.py."""

from ml_collections import ConfigDict

_RANK, _TAPS, _VOCABULARY = 64, (2, 15, 27), 512


def _trainer(steps: int, learning_rate: float, **changes: object) -> dict:
    shape = {"steps": steps, "rows": 2, "length": 256, "scored": 184, "dtype": "bfloat16"}
    optimizer = {"optimizer": "muon", "learning_rate": learning_rate, "warmup": 0.05}
    return shape | optimizer | {"checkpoint_every": 100} | changes


def _head(
    objective: str, trainer: dict, settings: list, vocabulary: int = 0, **options: object
) -> dict:
    recipe = {"objective": objective, "name": objective.lower(), "options": options}
    small = {"vocabulary": vocabulary} if vocabulary else {}
    return recipe | small | {"trainer": trainer, "settings": settings}


def _round(
    name: str, prompts: int, block: int, sliding: bool, trainer: dict, **options: object
) -> dict:
    states = {"prompts": prompts, "collect": {"block": block, "sliding": sliding}}
    options = {"lora": _RANK, "labels": "reference", "watch": 0} | options
    return {"name": name, "options": options, "trainer": trainer} | states


def _tuned(objective: str, blocks: tuple, *rounds: dict) -> dict:
    return {"objective": objective, "rounds": rounds, "settings": [{"block": n} for n in blocks]}


def _chains(*lengths: int) -> list[dict]:
    return [{"length": length, "branching": 1} for length in lengths]


def _quick() -> dict:
    brief = _trainer(2, 1e-3, rows=1, length=512, scored=512, optimizer="adamw", dtype="float32")
    dspark = ("DSpark", _head("DSpark", brief, _chains(3), 64, block=3, taps=(1,), rank=4))
    forcing = _round("forcing", 4, 4, False, brief, lora=2)
    return {
        "model": "<tiny bytes>",
        "prompts": {"train": 8, "validation": 2, "test": 2},
        "quantize": "int16",
        # Too few to count as a loop, which is all that so short a run learns.
        "max_new_tokens": 8,
        "trials": 1,
        "timed": 2,
        "batch": 1,
        "base": {"options": {"lora": 2}, "trainer": brief},
        "lookup": [{"length": 3}],
        "recording": {"prompts": 2, "taps": (1,)},
        "heads": [dspark],
        "tuned": [("Jacobi Forcing", _tuned("JacobiForcing", (2, 4), forcing))],
        "gsm8k": {
            "prompts": 2,
            "changes": {"max_new_tokens": 8, "timed": 2, "trials": 1},
            "head": ("DSpark", dspark[1] | {"name": "gsm8k-head"}),
        },
    }


def get_config() -> ConfigDict:
    trees = [{"nodes": nodes, "length": 6} for nodes in (7, 11)]
    medusa = _head("Medusa", _trainer(150, 1e-2), trees + _chains(6), count=6)
    eagle = _head("Eagle3", _trainer(400, 3e-3), _chains(7, 11, 15), _VOCABULARY, taps=_TAPS)
    block = {"taps": _TAPS, "layers": 2, "rank": 64}
    dspark = _head("DSpark", _trainer(600, 3e-3), _chains(11, 15), _VOCABULARY, block=15, **block)
    consistency = (
        _round("cllm-1", 200, 12, True, _trainer(150, 3e-3), states=2),
        _round("cllm-2", 800, 12, True, _trainer(450, 3e-3), states=4),
    )
    forcing = (
        _round("forcing-1", 200, 6, False, _trainer(150, 3e-3)),
        _round("forcing-2", 800, 12, False, _trainer(450, 3e-3)),
    )
    small_trees = [{"nodes": nodes, "length": 4} for nodes in (4, 7)]
    long_rows = _trainer(700, 3e-3, length=416, scored=416)
    general = _head("Eagle3", long_rows, small_trees, 2048, depth=3, taps=_TAPS)
    return ConfigDict(
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "system": "Write Python.",
            "prompts": {"train": 12_000, "validation": 200, "test": 400},
            "score_on": "test",
            "quantize": "int16",
            "max_new_tokens": 96,
            "trials": 16,
            "timed": 64,
            "temperature": 0.7,
            "batch": 8,
            "base": {"options": {"lora": _RANK}, "trainer": _trainer(120, 2e-3)},
            "lookup": [{"length": length} for length in (3, 7)],
            "recording": {"prompts": 1500, "taps": _TAPS},
            "heads": [("Medusa", medusa), ("EAGLE-3", eagle), ("DSpark", dspark)],
            "tuned": [
                ("Consistency LLM", _tuned("Consistency", (8, 12, 16), *consistency)),
                ("Jacobi Forcing", _tuned("JacobiForcing", (8, 12, 16), *forcing)),
            ],
            "gsm8k": {
                "prompts": 1000,
                "changes": {"max_new_tokens": 128, "timed": 40, "trials": 8},
                "head": ("EAGLE-3", general | {"name": "gsm8k-head"}),
            },
            "quick": _quick(),
        }
    )
