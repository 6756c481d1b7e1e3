"""What all kinds of head share in the layout of speculators, which vLLM serves."""

from typing import Any

from specdec.checkpoints.export import llama_sizes
from specdec.checkpoints.families.llama import LLAMA
from specdec.models.heads import DraftHead

BUFFERS = rf"{LLAMA.buffers}|verifier_(lm_head|norm)\.weight"
"""The tensors that no head reads. speculators may save the target's, which it trains with."""


def default_taps(layers: int) -> tuple[int, ...]:
    """EAGLE-3's low, middle and high state, which speculators takes for every kind of head."""
    return 2, layers // 2, layers - 3


def common_entries(
    head: DraftHead, algorithm: str, length: int, target_classes: list[str], **layer: Any
) -> dict[str, Any]:
    """The part of config.json that does not depend on the kind. `layer` adds to the sizes."""
    return {
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": length}],
            "verifier": {"name_or_path": head.target.name, "architectures": target_classes},
        },
        "transformer_layer_config": layer | llama_sizes(head.config),
        "draft_vocab_size": head.output_size or head.config.vocab_size,
        "dtype": "float32",
    }
