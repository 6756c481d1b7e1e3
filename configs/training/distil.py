"""SmolLM2-135M learns from the 360M model, on its own text. A starting point."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "target": "HuggingFaceTB/SmolLM2-360M-Instruct",
            "objective": "distillation",
            "options": {"lora": 16, "divergence": "forward_kl"},
            "text": "model",
            "collect": {"max_new_tokens": 128, "temperature": 1.0},
            "trainer": {"steps": 200, "rows": 1, "length": 512, "learning_rate": 0.001},
        }
    )
