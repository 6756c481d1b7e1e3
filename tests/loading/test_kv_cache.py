import numpy as np
import pytest

import specdec
from specdec import SpecdecError, load
from specdec.methods.setups import Setup
from tests.checkpoints import write_checkpoint
from tests.models.passes import TOKENS, full_pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "float32"),
        ({"quantize": "int16"}, "float32"),
        ({"quantize": "int8"}, "float16"),
        ({"quantize": "int4", "kv_cache": "float32"}, "float32"),
        ({"kv_cache": "float16"}, "float16"),
    ],
)
def test_the_type_follows_the_weights_unless_it_is_set(folder, settings, expected):
    model = Setup(target=str(folder), **settings).load_target()
    assert model.init_cache(1, 8, 1).layers[0].keys.dtype == expected


def test_a_float16_cache_is_close_and_speculation_stays_exact(folder):
    half = load(folder, kv_cache="float16")
    error = np.abs(full_pass(half, TOKENS) - full_pass(load(folder), TOKENS)).max()
    assert 0 < error < 0.02
    options = {"sampling": specdec.Sampling(temperature=0.7), "seed": 1, "max_new_tokens": 24}
    tree = specdec.drafters.DraftTree(load(folder, quantize="int8"), nodes=5, length=2)
    plain, drafted = (specdec.generate(half, [3, 4, 5], drafter=d, **options) for d in (None, tree))
    assert drafted.tokens == plain.tokens and drafted.stats.rounds < plain.stats.rounds
    np.testing.assert_array_equal(drafted.logprobs, plain.logprobs)


def test_other_types_are_refused(folder):
    with pytest.raises(SpecdecError, match="kv_cache must be None, 'float32' or 'float16'"):
        load(folder, kv_cache="int8")
    with pytest.raises(SpecdecError, match="needs the CPU kernels"):
        load(folder, kv_cache="float16", native=False)
    assert load(folder, kv_cache="float32", native=False).kv_cache is None
