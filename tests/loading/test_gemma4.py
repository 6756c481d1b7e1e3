"""Gemma 4: its published layout, rings that wrap, and everything that runs part of its stack."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import specdec
from specdec import Sampling, SpecdecError, drafters, ops, training
from specdec.analysis.probes import Probe
from specdec.checkpoints.families import read_blueprint
from specdec.early_exit import Calm, EarlyExit, SelfDraft, View
from specdec.models import random_transformer
from specdec.models.masked import masked_layer
from specdec.testing import check_model
from tests.checkpoints import (
    GEMMA4_EXPERTS,
    SETTINGS,
    VOCAB,
    edit_json,
    edit_tensors,
    reference_logits,
    write_checkpoint,
)
from tests.decoding.test_program import lowered, moved_inside_loops
from tests.loading.test_families import assert_matches_reference
from tests.loading.test_family_decoding import SEEDS, Forked, noise_for
from tests.models.passes import TOKENS, commit, extend, full_pass, text_nodes

CONFIG = {"model_type": "gemma4_text"} | SETTINGS["gemma4_text"]
PROMPT = [5, 17, 40, 3, 99]
OPTIONS = dict(sampling=Sampling(0.7), seed=0, max_new_tokens=24, eos_ids=())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gemma4"), "gemma4")


def test_the_published_layout_loads_as_the_one_that_transformers_saves_now(folder, tmp_path):
    """It gives `global_head_dim`, and has key and value weights for the layers that share."""
    published = shutil.copytree(folder, tmp_path / "published")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["per_layer_config"]
    edit_json(published / "config.json", text_config=text | {"global_head_dim": 16})

    def with_unused(tensors):
        first = {name: x for name, x in tensors.items() if "language_model.layers.0.self" in name}
        assert first
        return {name.replace(".0.", ".2."): x for name, x in first.items()} | tensors

    edit_tensors(published, with_unused)
    model, expected = specdec.load(published), specdec.load(folder)
    assert model.config == expected.config
    jax.tree.map(np.testing.assert_array_equal, model.params, expected.params)


def test_layers_that_share_have_no_cache(folder):
    layers = specdec.load(folder).init_cache(1, 64, 3).layers
    assert [kv and kv.keys.shape[2:] for kv in layers] == [(8 + 3, 10), (64 + 3, 16), None, None]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"num_kv_shared_layers": 3}, "no earlier layer"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"per_layer_config": {"1": {"head_dim": 16}}}, "same heads"),
        ({"per_layer_config": {"1": {"intermediate_size": 9}}}, "1.intermediate_size"),
        ({"per_layer_config": {"7": {"head_dim": 16}}}, "per_layer_config.7"),
        ({"global_head_dim": 15}, "even number"),
        ({"vocab_size_per_layer_input": 7}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "num_experts is missing"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(fields, message):
    with pytest.raises(SpecdecError, match=message):
        read_blueprint(CONFIG | fields)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, GEMMA4_EXPERTS], ids=["shared", "experts"])
def test_tokens_are_those_of_transformers_after_the_ring_has_wrapped(tmp_path, settings):
    """A ring holds 8 + 128 entries here. It wraps in prefill, and twice more in decoding."""
    write_checkpoint(tmp_path, "gemma4", max_position_embeddings=512, **settings)
    model, new = specdec.load(tmp_path), 300
    prompts = [np.random.default_rng(0).integers(3, 90, 200).tolist(), [7]]
    places = np.array([len(prompt) + np.arange(new) for prompt in prompts])
    for temperature in (0, 1):
        options = dict(sampling=Sampling(temperature), seed=SEEDS, max_new_tokens=new, eos_ids=())
        texts = np.zeros((2, 512), np.int32)
        plain = specdec.generate(model, prompts, drafter=Forked(texts.copy(), 0), **options)
        for text, result in zip(texts, plain, strict=True):
            text[: len(result.prompt_tokens) + new] = result.prompt_tokens + result.tokens
        logits = np.take_along_axis(reference_logits(tmp_path, texts), places[..., None] - 1, 1)
        expected = (logits + temperature * noise_for(places)).argmax(-1).tolist()
        assert [result.tokens for result in plain] == expected

        for known, least, most in ((texts, 2, 4), ((texts + 7) % VOCAB, 1, 1.5)):
            fast = specdec.generate(model, prompts, drafter=Forked(known, 4, 5), **options)
            assert [result.tokens for result in fast] == expected
            assert all(least <= result.stats.tokens_per_round < most for result in fast)
            if model.native:
                assert [each.logprobs for each in fast] == [each.logprobs for each in plain]


@pytest.mark.slow
def test_the_experts_give_the_logits_of_transformers(tmp_path):
    assert_matches_reference(write_checkpoint(tmp_path, "gemma4", **GEMMA4_EXPERTS))


@pytest.mark.slow
def test_the_loop_copies_neither_a_ring_nor_a_shared_cache():
    """Each cache outweighs every activation."""
    sizes = dict(num_attention_heads=8, num_key_value_heads=8, head_dim=128, global_head_dim=128)
    sizes |= dict(sliding_window=900, max_position_embeddings=2048)
    model = random_transformer(read_blueprint(CONFIG | sizes).config)
    hlo = lowered(model, drafters.DraftTree(model), budget=1000).compile().as_text()
    assert moved_inside_loops(hlo, 1024 * 1024) == []


@pytest.mark.slow
def test_training_passes_shared_keys_and_layer_inputs_on(folder):
    model, row = specdec.load(folder, native=False), training.Row(40, 40)
    row.add(TOKENS[0].tolist())
    batch = training.Batch.of([row], {})
    logits = jax.jit(lambda model, batch: model.logits(batch.states(model)[-1]))(model, batch)
    np.testing.assert_allclose(logits, reference_logits(folder, TOKENS[:1]), atol=1e-4)
    for layer, message in ((0, "per-layer input"), (2, "layer 0, which did not run")):
        with pytest.raises(SpecdecError, match=message):
            masked_layer(model, layer, np.zeros((1, 40, 36), np.float32), batch.sight)


@pytest.mark.slow
def test_a_tuned_model_is_saved_for_transformers(folder, tmp_path):
    objective = training.NextToken(specdec.load(folder, native=False))
    settings = training.Settings(steps=12, rows=1, length=12, learning_rate=1e-2)
    out = training.train(objective, [training.Example(PROMPT, [7, 8])], tmp_path, settings)
    losses = [record["loss"] for record in training.read_metrics(out)]
    assert losses[-1] < losses[0] / 2
    assert reference_logits(out, [[*PROMPT, 7]])[0, -2:].argmax(-1).tolist() == [7, 8]


@pytest.mark.slow
def test_waiting_tokens_keep_their_layer_inputs_and_their_windows(folder):
    """All tokens exit early, so the queue grows longer than the ring's slots."""
    model = specdec.load(folder)
    exiting = EarlyExit(model, Calm(0.0), (1, 3), queue=16)
    expected = extend(model, model.init_cache(2, 0, 40), text_nodes(TOKENS))[1].layers[1].keys
    cache, one = exiting.init_cache(2, 40, 1), np.ones(2, np.int32)
    for i in range(40):
        _, cache = extend(exiting, cache, specdec.Nodes.chain(TOKENS[:, i, None], i * one, one))
        cache = commit(exiting, cache, one)
    assert cache.queue.done.tolist() == [[34, 34]] * 2
    np.testing.assert_allclose(cache.kv.layers[1].keys[:, :, :34], expected[:, :, :34], atol=1e-4)
    states = model.extend(model.init_cache(2, 0, 40), text_nodes(TOKENS), taps=(4,))[0].taps[0]
    np.testing.assert_allclose(cache.queue.states[:, 33 % 17], states[:, 33], atol=1e-4)


@pytest.mark.slow
def test_a_view_may_skip_a_layer_whose_keys_are_shared(folder):
    model = specdec.load(folder)
    view = View(model, [1])
    check_model(view, length=32)
    plain = specdec.generate(model, PROMPT, **OPTIONS)
    result = specdec.generate(model, PROMPT, drafter=SelfDraft(view), **OPTIONS)
    assert result.tokens == plain.tokens
    assert result.stats.drafted > 0

    text = np.array([PROMPT + plain.tokens])
    whole, part = (jax.nn.log_softmax(full_pass(each, text))[0, 4:-1] for each in (model, view))
    kl = float((np.exp(whole) * (whole - part)).sum(-1).mean())
    assert Probe(model, [plain]).without([1]).kl == pytest.approx(kl, rel=1e-3)


@pytest.mark.slow
def test_a_trained_head_drafts_for_it(folder, tmp_path):
    target, greedy = specdec.load(folder), dict(max_new_tokens=24, eos_ids=())
    plain = specdec.generate(target, PROMPT, **greedy)
    settings = training.Settings(steps=80, rows=1, length=32, learning_rate=1e-2)
    objective = training.Eagle(specdec.load(folder, native=False))
    out = training.train(objective, [training.Example(PROMPT, plain.tokens)], tmp_path, settings)
    result = specdec.generate(target, PROMPT, drafter=drafters.Eagle(specdec.load(out)), **greedy)
    assert result.tokens == plain.tokens
    assert result.stats.tokens_per_round > 2


@pytest.mark.parametrize("native", sorted({False, ops.native_available()}))
def test_tokens_outside_the_cache_see_what_the_last_committed_one_saw(folder, native):
    model = specdec.load(folder, native=native)
    mixer = dataclasses.replace(model.config.layer(2).mixer, rope=None)
    rng, length = np.random.default_rng(0), np.int32([30, 5])
    ring = ops.KV(*rng.standard_normal((2, 2, 2, 11, 10), np.float32), is_ring=True)
    hidden = rng.standard_normal((2, 3, 36), np.float32)

    @jax.jit
    def both_ways(weights):
        together = mixer(weights, hidden, ring, mixer.plan_after(length, length > 0))[0]
        start, count, parents = np.int32([0, 0]), np.int32([1, 1]), np.int32([[-1], [-1]])
        last = ops.Layout(length - 1, start, count, parents, length[:, None] - 1)
        return together[:, 1:2], mixer(weights, hidden[:, 1:2], ring, mixer.plan(last, None))[0]

    together, alone = both_ways(model.weights(model.params["layers"][2]))
    np.testing.assert_allclose(together, alone, atol=1e-5)
    assert np.abs(alone - hidden[:, 1:2]).max() > 0.5
