"""The shapes of some published models, for `random_transformer`."""

import dataclasses

from specdec.models.config import TransformerConfig
from specdec.models.delta_rule import DeltaRule, hybrid
from specdec.models.feed_forward import Experts, Mlp
from specdec.models.rotary import Rope


def _llama(
    vocab_size: int, width: int, layers: int, heads: int, kv_heads: int, mlp_width: int, tied: bool
) -> TransformerConfig:
    return TransformerConfig(
        vocab_size=vocab_size,
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=width // heads,
        mlp_width=mlp_width,
        max_context=8192,
        tied_head=tied,
    )


SHAPES = {
    "smollm2-135m": _llama(49_152, 576, 30, 9, 3, 1536, tied=True),
    "smollm2-1.7b": _llama(49_152, 2048, 24, 32, 32, 8192, tied=True),
    "llama-3-1b": _llama(128_256, 2048, 16, 32, 8, 8192, tied=True),
    "llama-3-8b": _llama(128_256, 4096, 32, 32, 8, 14_336, tied=False),
    "llama-3-70b": _llama(128_256, 8192, 80, 64, 8, 28_672, tied=False),
}


def mixture(config: TransformerConfig, width: int, count: int, per_token: int) -> TransformerConfig:
    """`config` with experts in the place of each MLP."""
    experts = Experts(Mlp(width), count, per_token, renormalize=True)
    layer = dataclasses.replace(config.layer(0), feed_forward=experts)
    return dataclasses.replace(config, stack=(layer,))


QWEN3_30B_A3B = mixture(
    TransformerConfig(151_936, 2048, 48, 32, 4, 128, 6144, 32_768, head_norms=True), 768, 128, 8
)

QWEN3_5_0_8B = hybrid(
    TransformerConfig(
        vocab_size=248_320,
        width=1024,
        layers=24,
        heads=8,
        kv_heads=2,
        head_dim=256,
        mlp_width=3584,
        max_context=262_144,
        tied_head=True,
        rope=Rope(1e7, 0.25),
        head_norms=True,
    ),
    DeltaRule(conv_size=4, key_heads=16, value_heads=16, key_size=128, value_size=128),
    attends=[False, False, False, True],
)
"""Apart from `SHAPES`, whose users expect a KV cache in every layer."""
