"""What the transformer and the state-space model have in common."""

import dataclasses
from typing import Any, TypeVar

import jax

from specdec.contracts import Model, ModelInfo
from specdec.models.config import TransformerConfig
from specdec.models.sharding import mesh_of, whole
from specdec.pytrees import pytree, static, tree_bytes

_T = TypeVar("_T")


@pytree
class Stack(Model):
    """An embedding, layers and a head."""

    params: dict[str, Any] = dataclasses.field(repr=False)
    config: TransformerConfig = static()
    native: bool = static(default=False)
    """Whether the weights are packed for the CPU kernels."""
    dtype: str = static(default="float32")
    """The type in which matrices are applied, and that of keys and values."""
    info: ModelInfo = static(default=ModelInfo())
    is_split: bool = static(default=False)
    """Whether the layers are split over a mesh's `model` axis."""

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def skips_dead_tokens(self) -> bool:
        return self.native

    @property
    def max_context(self) -> int:
        return self.config.max_context

    @property
    def nbytes(self) -> int:
        """The memory that the weights take."""
        return tree_bytes(self.params)

    @property
    def _outer(self) -> dict[str, Any]:
        return {name: arrays for name, arrays in self.params.items() if name != "layers"}

    def _placed(self, empty_cache: _T) -> _T:
        """XLA merges equal zeros, and would split a draft's cache along with its target's."""
        if self.is_split or self.native or (mesh := mesh_of(self.params)) is None:
            return empty_cache
        return jax.tree.map(lambda x: whole(x, mesh), empty_cache)
