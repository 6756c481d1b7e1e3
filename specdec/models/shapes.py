"""The shapes of some published models, for `random_transformer`."""

from specdec.models.config import TransformerConfig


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
