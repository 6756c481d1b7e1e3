"""The sizes and types that follow from the kind of device."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import specdec
from specdec import drafters
from specdec.decoding.prefill import chunk_size
from specdec.drafters.adaptive.pass_times import PassTimer
from specdec.models import TransformerConfig, random_transformer
from specdec.models.devices import assuming, device_facts
from specdec.runtime import jobs

CONFIG = TransformerConfig(vocab_size=104, layers=1, max_context=2048)


def device(kind, capability=None):
    found = SimpleNamespace(device_kind=kind, compute_capability=capability)
    return found if capability else SimpleNamespace(device_kind=kind)


H100, T4 = device("NVIDIA H100 80GB HBM3", "9.0"), device("Tesla T4", "7.5")


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (device("cpu"), (128, 16, True)),
        (T4, (128, 16, False)),
        (device("NVIDIA A100-SXM4-80GB", "8.0"), (128, 32, True)),
        (device("NVIDIA L4", "8.9"), (512, 64, True)),
        (H100, (256, 64, True)),
        (device("NVIDIA B200", "10.0"), (256, 64, True)),
        (device("AMD Instinct MI300X", "gfx942"), (256, 64, True)),
        (device("TPU v5 lite"), (256, 64, True)),
        (device("TPU v6 lite"), (512, 64, True)),
    ],
)
def test_sizes_follow_the_device(found, expected):
    facts = device_facts(found)
    assert (facts.chunk, facts.widest_pass, facts.has_bfloat16) == expected


def test_chunks_and_trees_grow_on_an_accelerator():
    target = random_transformer(CONFIG, native=False)
    costs = drafters.Costs(np.ones(64))
    assert (chunk_size(4096), drafters.auto(target, costs=costs).slots) == (128, 15)
    with assuming(device_facts(H100)):
        large = drafters.auto(target, costs=costs)
        assert (chunk_size(4096), large.slots, large.depth) == (256, 63, 15)
    assert chunk_size(4096) == 128


def test_passes_are_timed_on_the_cache_that_generate_makes():
    target = random_transformer(CONFIG, native=False)
    job = next(jobs.plan(target, [[1, 2, 3]]))
    prefiller = job.decoder.prefiller(job.inputs.prompts.tokens.shape[1])
    real = prefiller.allocate(job.inputs.prompts).cache
    assert PassTimer(target, 1, 16)._cache.layers[0].keys.shape == real.layers[0].keys.shape


def test_a_program_for_one_device_knows_which_weights_lie_in_host_memory():
    params = random_transformer(CONFIG, native=False, on_host=True).params
    weights = params["layers"][0]["up"]["weight"], params["embedding"]["weight"]
    spaces = [aval.memory_space for aval in jax.make_jaxpr(lambda *x: x)(*weights).in_avals]
    assert spaces == [jax.memory.Space.Host, jax.memory.Space.Device]


@pytest.mark.slow
def test_layers_in_host_memory_give_the_same_tokens_on_one_device():
    models = [random_transformer(CONFIG, native=False, on_host=x) for x in (True, False)]
    hosted, resident = (specdec.generate(x, [1, 2, 3], max_new_tokens=8).tokens for x in models)
    assert hosted == resident
