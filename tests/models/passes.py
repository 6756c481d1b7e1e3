"""Compiled passes that the model and loader tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec import ops
from specdec.contracts import Nodes

TOKENS = np.random.default_rng(0).integers(0, 101, (2, 40))


def need_kernels():
    if not ops.native_available():
        pytest.skip("the native kernels are not built")


def text_nodes(tokens):
    batch, length = tokens.shape
    return Nodes.chain(tokens, jnp.zeros(batch, int), jnp.full(batch, length, jnp.int32))


@jax.jit
def full_pass(model, tokens):
    """Logits for whole texts, from an empty cache."""
    cache = model.init_cache(len(tokens), 0, tokens.shape[1])
    return model.extend(cache, text_nodes(tokens))[0].logits


@jax.jit
def extend(model, cache, nodes):
    scores, cache = model.extend(cache, nodes)
    return scores.logits, cache


@jax.jit
def commit(model, cache, count, path=None):
    return model.commit(cache, count, path)
