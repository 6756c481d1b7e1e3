"""The sizes and types that follow from the kind of device."""

import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import specdec
from experiments.device_checks.models import block_head
from specdec import drafters
from specdec.decoding.prefill import chunk_size
from specdec.drafters.adaptive.pass_times import PassTimer
from specdec.models import TransformerConfig, random_transformer
from specdec.models.devices import assuming, device_facts
from specdec.models.shapes import SHAPES
from specdec.storage import timings
from tests.lowering import program_arguments

CONFIG = TransformerConfig(vocab_size=104, layers=1, max_context=2048)


def device(kind, capability=None):
    found = SimpleNamespace(device_kind=kind, compute_capability=capability)
    return found if capability else SimpleNamespace(device_kind=kind)


H100, T4 = device("NVIDIA H100 80GB HBM3", "9.0"), device("Tesla T4", "7.5")


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (device("cpu"), (128, 16, True)),
        (T4, (128, 32, False)),
        (device("NVIDIA A100-SXM4-80GB", "8.0"), (128, 32, True)),
        (device("NVIDIA L4", "8.9"), (512, 64, True)),
        (H100, (256, 64, True)),
        (device("NVIDIA B200", "10.0"), (256, 64, True)),
        (device("AMD Instinct MI300X", "gfx942"), (256, 64, True)),
        (device("NVIDIA GeForce RTX 3090", "8.6"), (128, 32, True)),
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


def shaped(name, **changes):
    config = dataclasses.replace(SHAPES[name], **changes)
    return random_transformer(config, dtype="bfloat16", native=False, abstract=True)


def test_in_bfloat16_auto_times_nothing_and_divides_a_pass_among_the_rows(monkeypatch):
    monkeypatch.delattr(timings, "recall")
    target = shaped("llama-3-8b")
    with assuming(device_facts(H100)):
        free, drafted = drafters.auto(target), drafters.auto(target, shaped("llama-3-1b"))
        assert drafters.auto(target, batch_size=8).slots == 15
        # Its 30 layers take nearly as long to start as the target takes to run.
        deep = drafters.auto(shaped("smollm2-1.7b"), shaped("smollm2-135m"))
        head = drafters.auto(target, jax.eval_shape(lambda: block_head(target)))
    assert [free.slots_for(rows) for rows in (1, 2, 8, 128, 999)] == [63, 63, 15, 0, 0]
    assert [drafted.slots_for(rows) for rows in (1, 8)] == [63, 31]
    assert isinstance(drafted.drafters[-1], drafters.DraftTree)
    assert isinstance(head.drafters[1], drafters.DraftBlock)
    assert not isinstance(deep.drafters[-1], drafters.DraftTree)


def test_a_full_batch_verifies_fewer_slots_and_gives_the_same_tokens(target):
    members, prompts = [drafters.Lookup(length=7)], np.tile([1, 2, 3], (4, 4))
    plain = specdec.decode(target, prompts, max_new_tokens=40)
    rounds = []
    for tokens in (4, 8, None):
        drafter = drafters.Merge(members, pass_tokens=tokens)
        found = specdec.decode(target, prompts, max_new_tokens=40, drafter=drafter)
        np.testing.assert_array_equal(found.tokens, plain.tokens)
        rounds.append(found.rounds[0])
    assert plain.rounds[0] == rounds[0] > rounds[1] >= max(rounds[2], 20)


def test_passes_are_timed_on_the_cache_that_generate_makes():
    target = random_transformer(CONFIG, native=False)
    decoder, inputs = program_arguments(target, [[1, 2, 3]])
    prefiller = decoder.prefiller(inputs.prompts.tokens.shape[1])
    real = prefiller.allocate(inputs.prompts).cache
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
