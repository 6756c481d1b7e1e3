"""How much of a model's weights a forward pass reads, which with experts depends on its tokens."""

from typing import Any

import jax
import numpy as np

from specdec.models.config import declare_parameters
from specdec.models.parameters import Parameter
from specdec.models.transformer import Transformer
from specdec.pytrees import tree_bytes


def bytes_read(model: Any, tokens: Any) -> np.ndarray:
    """The weights that passes over that many tokens read, if each picks its experts at random.

    Looks inside wrappers. A model that holds no `Transformer` counts as reading one byte.
    """

    def read(parameter: Parameter, weight: Any) -> np.ndarray:
        return tree_bytes(weight) * (1 - (1 - parameter.active) ** np.asarray(tokens))

    total = np.zeros(np.shape(tokens))
    for part in transformers_in(model):
        declared = declare_parameters(part.config)
        # Of the other tables, a pass only looks up a few rows.
        for name in ("layers", part.config.output_table):
            total += sum(jax.tree.leaves(jax.tree.map(read, declared[name], part.params[name])))
    return np.maximum(total, 1)


def transformers_in(model: Any) -> list[Transformer]:
    parts = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Transformer))
    return [part for part in parts if isinstance(part, Transformer)]
