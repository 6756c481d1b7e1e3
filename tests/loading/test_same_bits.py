"""A token's log-probabilities have the same bits alone, in a batch and in a block."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec.contracts import Nodes
from specdec.ops.reductions import log_normalizer
from tests.checkpoints import VOCAB, write_checkpoint


# Only optimised code fuses a product into a sum.
@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})
def logprobs(model, tokens):
    rows, size = tokens.shape
    nodes = Nodes.chain(tokens, jnp.zeros(rows, jnp.int32), jnp.full(rows, size))
    logits = model.extend(model.init_cache(rows, 8, size), nodes)[0].logits
    return logits - log_normalizer(logits)[..., None]


@pytest.mark.parametrize("family", ["gemma2", pytest.param("gemma4_text", marks=pytest.mark.slow)])
def test_norms_and_caps_outside_the_kernels_round_alike(tmp_path, family):
    model = specdec.load(write_checkpoint(tmp_path, family))
    if not model.native:
        pytest.skip("Only the native kernels promise this.")
    tokens = np.arange(VOCAB // 4 * 4).reshape(-1, 4)
    alone = np.concatenate([logprobs(model, row[None, :1]) for row in tokens])
    np.testing.assert_array_equal(logprobs(model, tokens[:, :1]), alone)
    np.testing.assert_array_equal(logprobs(model, tokens)[:, :1], alone)
