"""A model is recognised by a sample of its weights."""

import pytest

from specdec.models import TransformerConfig, random_transformer
from specdec.models.heads import Signature
from tests.models.passes import need_kernels

CONFIG = TransformerConfig(32, width=64, layers=1, heads=2, kv_heads=2, head_dim=32, mlp_width=64)


@pytest.mark.parametrize("seed", range(8))
def test_a_signature_from_int16_knows_the_model_in_float32(seed):
    need_kernels()
    signature = Signature.of(random_transformer(CONFIG, seed, quantize="int16"))
    assert signature.matches(random_transformer(CONFIG, seed, native=False))
    assert not signature.matches(random_transformer(CONFIG, seed + 1, native=False))
