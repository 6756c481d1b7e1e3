"""One decoder stack. Every supported family is a configuration of it."""

from specdec.models.config import TransformerConfig
from specdec.models.mamba_config import MambaConfig
from specdec.models.random import random_transformer
from specdec.models.rotary import Rope
from specdec.models.transformer import KVCache, Transformer

__all__ = [
    "KVCache",
    "MambaConfig",
    "Rope",
    "Transformer",
    "TransformerConfig",
    "random_transformer",
]
