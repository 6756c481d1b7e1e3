"""One decoder stack. Every supported family is a configuration of it."""

from typing import TYPE_CHECKING, Any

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
    "from_arrays",
    "random_transformer",
]

if TYPE_CHECKING:
    from specdec.checkpoints.arrays import from_arrays
else:

    def __getattr__(name: str) -> Any:
        """The families' files import the models, so `from_arrays` is imported when it is used."""
        if name != "from_arrays":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from specdec.checkpoints.arrays import from_arrays

        return from_arrays
