"""Mixtures of experts on a mesh."""

import jax
import numpy as np
import pytest

import specdec
from tests.checkpoints import write_checkpoint
from tests.models.passes import TOKENS, full_pass

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("family", "quantize"), [("qwen3_moe", None), ("mixtral", "int8")])
def test_every_device_holds_a_part_of_every_expert(tmp_path, family, quantize):
    folder = write_checkpoint(tmp_path, family)
    split = specdec.load(folder, quantize=quantize, mesh="data=2,model=4")
    for name, axis in (("experts_up", 2), ("experts_down", 1)):
        for leaf in jax.tree.leaves(split.params["layers"][0][name]["weight"]):
            assert 4 * leaf.sharding.shard_shape(leaf.shape)[axis] == leaf.shape[axis]
    expected = full_pass(specdec.load(folder, quantize=quantize, native=False), TOKENS)
    # On a mesh, attention's inputs fall into other quantization groups.
    errors = np.abs(full_pass(split, TOKENS) - np.asarray(expected))
    assert np.median(errors) < 0.02 if quantize else errors.max() < 1e-4
