"""A differentiable pass without a cache, in which a mask says what each token sees."""

import dataclasses
from typing import Any

import jax

from specdec.contracts import Nodes
from specdec.models.layers import Hidden
from specdec.models.transformer import Transformer
from specdec.ops import Mask


class MaskedPass:
    """Runs a model's layers one by one, and keeps the keys and values that later ones share.

    Only a model with per-layer inputs needs `nodes`. With `remat`, the backward pass computes each
    layer's inner values again.
    """

    def __init__(
        self, model: Transformer, sight: Mask, nodes: Nodes | None = None, *, remat: bool = False
    ) -> None:
        self._model, self._sight, self._remat = model, sight, remat
        self._inputs = model.layer_inputs(nodes)
        self._kvs: dict[int, Any] = {}

    def __call__(self, index: int, hidden: Hidden) -> Hidden:
        model = self._model
        layer, owner = model.config.layer(index), model.config.cache_owner(index)
        weights = model.weights(model.params["layers"][index])
        weights = dataclasses.replace(weights, is_training=True, layer_input=self._inputs[index])
        plan = layer.mixer and layer.mixer.plan(self._sight, None)
        shared = None if owner == index else self._kvs.get(owner)
        run = jax.checkpoint(layer) if self._remat else layer
        hidden, self._kvs[index] = run(weights, hidden, shared, plan)
        return hidden


def masked_layer(
    model: Transformer, layer: int, hidden: Hidden, sight: Mask, *, remat: bool = False
) -> Hidden:
    """Runs one layer that needs nothing but its input."""
    return MaskedPass(model, sight, remat=remat)(layer, hidden)
