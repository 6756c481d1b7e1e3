"""EAGLE's draft layer."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from specdec import ops
from specdec.contracts import Model, Nodes
from specdec.models.config import TransformerConfig, declare_parameters
from specdec.models.heads.autoregressive import Autoregressive
from specdec.models.heads.base import unit_scale
from specdec.models.layers import Hidden
from specdec.models.parameters import Parameter
from specdec.models.transformer import Transformer
from specdec.pytrees import pytree


@pytree
class EagleHead(Autoregressive):
    """One layer that predicts a token's last hidden state (Li et al., arXiv 2401.15077).

    It reads the token's embedding and the last hidden state of the token before it.
    """

    kind = "eagle"
    skipped = 0  # The first token reads zeros in place of a state.

    def declare(self) -> Any:
        width = self.config.width
        fuse = {"weight": Parameter("matrix", (width, 2 * width))}
        return {"fuse": fuse, "layers": declare_parameters(self._layer_config)["layers"]}

    def layer(self, dtype: str) -> Transformer:
        """The layer as a model without embedding or head, with its own cache."""
        native = isinstance(self.params["fuse"]["weight"], ops.Packed)
        return Transformer(self.params, self._layer_config, native, "float32" if native else dtype)

    def decoder(self, target: Any) -> Transformer:
        return self.layer(target.dtype)

    def target_features(self, taps: tuple[Hidden, ...], count: Any) -> Hidden:
        return taps[0]

    def logits(self, target: Model, features: Hidden, count: Any = None) -> Array:
        return target.logits(features, count)

    def fuse(self, target: Model, before: Hidden, nodes: Nodes) -> Hidden:
        both = jnp.concatenate([unit_scale(before), unit_scale(target.embed(nodes))], -1)
        return ops.linear(both, self.params["fuse"]["weight"], count=nodes.count)

    @property
    def _layer_config(self) -> TransformerConfig:
        """A plain layer of the target's sizes, whatever else its own layers have."""
        plain: dict[str, Any] = {"windows": (None,), "stack": (), "layer_inputs": None}
        return dataclasses.replace(self.config, layers=1, **plain)
