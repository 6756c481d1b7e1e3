"""A differentiable pass without a cache, in which a mask says what each token sees."""

import dataclasses

import jax

from specdec.models.layers import Hidden
from specdec.models.transformer import Transformer
from specdec.ops import Mask as Sight

__all__ = ["Sight", "masked_layer"]


def masked_layer(
    model: Transformer, layer: int, hidden: Hidden, sight: Sight, *, remat: bool = False
) -> Hidden:
    """Runs one layer. With `remat`, the backward pass computes its inner values again."""
    run = model.config.layer(layer)
    weights = dataclasses.replace(model.weights(model.params["layers"][layer]), is_training=True)
    plan = run.mixer and run.mixer.plan(sight, None)
    return (jax.checkpoint(run) if remat else run)(weights, hidden, None, plan)[0]
