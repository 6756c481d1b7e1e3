"""SmolLM2-1.7B with its 135M sibling as the draft, for `specdec generate --config`."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "target": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
            "draft": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "method": "auto",
        }
    )
