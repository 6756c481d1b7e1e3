"""Whole decodes in the forms that a GPU takes, run on the CPU."""

import jax
import numpy as np
import pytest

import specdec
from experiments.device_checks.models import block_head
from specdec import drafters
from specdec.models import TransformerConfig, random_transformer
from specdec.ops.platforms import tuned

DRAFTERS = {
    "chain": lambda draft: drafters.DraftModel(draft, length=3),
    "tree": lambda draft: drafters.DraftTree(draft, length=3),
    "block": lambda draft: drafters.DraftBlock(block_head(draft)),
    "recycling": lambda _: drafters.Recycling(),
    "memory": lambda _: drafters.Memory(7, 4, size=4096),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAFTERS)
def test_a_gpus_forms_draft_and_accept_what_the_cpus_do(name):
    config = TransformerConfig(vocab_size=24, layers=1)
    target, draft = (random_transformer(config, native=False, quantize=x) for x in (None, "int4"))

    def decoded():
        return specdec.decode(
            target,
            np.int32([[3, 1, 4, 1], [5, 9, 2, 6]]),
            max_new_tokens=40,
            drafter=DRAFTERS[name](draft),
            sampling=specdec.Sampling(temperature=0.5, top_k=8, top_p=0.9),
        )

    expected = decoded()
    with tuned(forms="gpu", kernels=False):
        actual = decoded()
    assert expected.rounds.max() < 40
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), actual, expected)
