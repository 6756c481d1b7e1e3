"""Mixtures of experts on a mesh."""

import jax
import numpy as np
import pytest

import specdec
from specdec import ops
from tests.checkpoints import write_checkpoint, write_mxfp4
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


def test_mxfp4_is_split_without_changing_a_value(tmp_path):
    published, dequantized = write_mxfp4(tmp_path / "published", tmp_path / "dequantized")
    expected = full_pass(specdec.load(dequantized), TOKENS)
    wide = specdec.load(published, mesh="model=2")
    np.testing.assert_allclose(full_pass(wide, TOKENS), expected, atol=1e-4)
    small = specdec.load(published, dtype="bfloat16", mesh="model=2")
    layers = small.params["layers"], wide.params["layers"]
    for name in ("experts_up", "experts_down"):
        ours, exact = (each[1][name]["weight"] for each in layers)
        assert ours.format == "mxfp4"
        np.testing.assert_array_equal(jax.vmap(ops.Quantized.dequantize)(ours), exact)
    assert np.median(np.abs(full_pass(small, TOKENS) - np.asarray(expected))) < 0.05
