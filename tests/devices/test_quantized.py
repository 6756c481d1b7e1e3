"""Checkpoints that were published quantized, on a mesh."""

import numpy as np
import pytest

import specdec
from specdec import ops
from tests.models.passes import TOKENS, full_pass
from tests.quantized.write_gguf import FILES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Some matrices")]


@pytest.mark.parametrize(
    ("name", "shards", "module"),
    [
        ("gguf/types.gguf", 2, "down"),
        ("gguf/types.gguf", 3, "up"),  # Padded, so that some inputs lose their groups.
        ("gguf/experts.gguf", 4, "experts_down"),
        ("safetensors/ct-w4-asymmetric", 4, "down"),
    ],
)
def test_a_mesh_keeps_the_grids(name, shards, module):
    path, tokens = FILES.parent / name, TOKENS % 32
    split = specdec.load(path, quantize="int16", mesh=f"model={shards}")
    weight = split.params["layers"][0][module]["weight"]
    assert isinstance(weight.format, ops.GridFormat)
    assert shards * weight.values.addressable_shards[0].data.size == weight.values.size
    expected = full_pass(specdec.load(path, native=False), tokens)
    np.testing.assert_allclose(full_pass(split, tokens), expected, atol=0.01)
