"""Compares the weights of models, whatever forms they are in."""

import jax
import numpy as np

from specdec import ops


def matrices(model):
    """Every parameter in float32, with the inputs of a matrix first."""

    def values(weight):
        if not isinstance(weight, ops.Packed | ops.Quantized):
            return np.asarray(weight)

        def read(one):
            return ops.embed(one, np.arange(weight.shape[1])).T

        is_stack = jax.tree.leaves(weight)[0].ndim == 3 + isinstance(weight, ops.Packed)
        return np.asarray(jax.vmap(read)(weight) if is_stack else read(weight))

    return jax.tree.map(values, model.params, is_leaf=lambda node: hasattr(node, "shape"))


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, matrices(first), matrices(second))
