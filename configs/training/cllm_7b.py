"""The CLLM paper's losses and optimiser for a 7B model, fully sharded.

Run only on a tiny model. It is meant for one host with 8 chips of 32 GB, such as a v6e-8.
The paper starts from a model that is already fine-tuned on the task: name yours with --model.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": "meta-llama/Llama-2-7b-hf",
            "objective": "consistency",
            "options": {
                "teacher": "global",
                "next_token": 10.0,
                "smoothing": 0.1,
                "labels": "reference",
            },
            "collect": {"block": 16, "max_new_tokens": 512, "augment": True},
            "trainer": {
                "steps": 1000,
                "rows": 8,
                "length": 2048,
                "scored": 1024,
                "learning_rate": 2e-05,
                "warmup": 0.03,
                "sharding": "full",
                "dtype": "bfloat16",
                "remat": True,
                "checkpoint_every": 250,
            },
        }
    )
