"""One transformer, of which every supported family is a configuration."""

from specdec.models.config import TransformerConfig
from specdec.models.random import random_transformer
from specdec.models.rotary import Rope
from specdec.models.transformer import KVCache, Transformer

__all__ = ["KVCache", "Rope", "Transformer", "TransformerConfig", "random_transformer"]
