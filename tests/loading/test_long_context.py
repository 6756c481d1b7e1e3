"""Rope scaling extends the context, and what was stored for the shorter one still fits."""

import dataclasses
import warnings

import numpy as np
import pytest

import specdec
from specdec import Sampling, drafters
from specdec.checkpoints.families import read_blueprint
from specdec.models.heads import MedusaHeads, Signature
from specdec.runtime.jobs import plan
from specdec.storage.identity import as_json, differences
from specdec.training.runs import identify
from tests.checkpoints import edit_json, reference_logits, write_checkpoint
from tests.loading.test_families import LINEAR, LLAMA, LLAMA3, YARN
from tests.models.passes import TOKENS, full_pass

ORIGINAL = "original_max_position_embeddings"
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.1, 1.5], "long_factor": [2.0, 30.0]}
PHI = {"rope_scaling": LONGROPE, ORIGINAL: 16, "partial_rotary_factor": 0.7}


def rescale(folder, **fields):
    edit_json(folder / "config.json", drop=["rope_parameters"], **fields)
    return folder


@pytest.mark.parametrize("layout", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        (LINEAR, 256),
        (LINEAR | {ORIGINAL: 16}, 64),
        (DYNAMIC, 256),
        (YARN, 64),
        (YARN | {ORIGINAL: 48}, 192),
        ({"type": "yarn", "factor": 1.5}, 96),
        (LLAMA3, 64),
        (LLAMA3 | {ORIGINAL: 64}, 512),
        (LONGROPE | {"factor": 8, ORIGINAL: 32}, 256),
        (LINEAR | {"factor": 0.5}, 64),
    ],
)
def test_the_context_is_the_longer_of_the_declared_and_the_scaled(layout, scaling, context):
    assert read_blueprint(LLAMA | {layout: scaling, "head_dim": 4}).config.max_context == context


def test_gemma3_already_counts_its_factor():
    config = {"model_type": "gemma3_text", "rope_parameters": {"full_attention": LINEAR}}
    assert read_blueprint(config).config.max_context == 131_072
    assert read_blueprint(config | {"max_position_embeddings": 64}).config.max_context == 256


def test_dynamic_angles_advance_at_the_frequencies_of_transformers():
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LLAMA | {"rope_scaling": DYNAMIC, "max_position_embeddings": 1024}
    rope = read_blueprint(config).config.rope
    for length in (5, 1020, 1030, 2000, 4090):
        expected, _ = ROPE_INIT_FUNCTIONS["dynamic"](LlamaConfig.from_dict(config), seq_len=length)
        before, after = rope.radians(np.float32([[[length - 5], [length + 3]]]), 10)[0]
        np.testing.assert_allclose((after - before) / 8, expected, rtol=1e-3)


def test_longrope_is_that_of_transformers_unless_a_view_spans_the_switch(tmp_path):
    rescale(write_checkpoint(tmp_path, "phi3"), **PHI)
    logits = full_pass(specdec.load(tmp_path), TOKENS)
    short, long = reference_logits(tmp_path, TOKENS[:, :16]), reference_logits(tmp_path, TOKENS)
    np.testing.assert_allclose(logits[:, :16], short, atol=5e-5)
    assert abs(short - long[:, :16]).max() > 0.1
    # Through two windows of 8, a token sees the 14 before it.
    np.testing.assert_allclose(logits[:, 15 + 14 :], long[:, 15 + 14 :], atol=5e-5)


@pytest.mark.parametrize(("scaling", "count"), [(DYNAMIC, 1), (LONGROPE, 1), (LINEAR, 0)])
def test_passing_the_original_context_warns_once(scaling, count, tmp_path):
    sizes = {ORIGINAL: 16, "max_position_embeddings": 64 if scaling is LONGROPE else 16}
    write_checkpoint(tmp_path, "phi3" if scaling is LONGROPE else "llama")
    fields = PHI if scaling is LONGROPE else {"rope_scaling": scaling}
    model = specdec.load(rescale(tmp_path, **fields | sizes))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        plan(model, [[1] * 10], max_new_tokens=7)
        assert not caught
        for limit in 8, 9:
            plan(model, [[1], [1] * 10], max_new_tokens=limit)
            assert ["original context" in str(each.message) for each in caught] == [True] * count


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*original context")
def test_speculation_is_exact_across_the_end_of_the_original_context(tmp_path):
    model = specdec.load(rescale(write_checkpoint(tmp_path, "phi3"), **PHI))
    options = dict(sampling=Sampling(1), seed=0, max_new_tokens=30, eos_ids=())
    prompts = [TOKENS[0, :9].tolist(), TOKENS[1, :20].tolist()]
    plain = specdec.generate(model, prompts, **options)
    fast = specdec.generate(model, prompts, drafter=drafters.DraftModel(model), **options)
    assert [result.tokens for result in fast] == [result.tokens for result in plain]
    assert all(len(result.tokens) == 30 and result.stats.accepted > 15 for result in fast)


def test_heads_and_runs_outlive_a_longer_context(tmp_path):
    before = specdec.load(write_checkpoint(tmp_path))
    model = specdec.load(rescale(tmp_path, rope_scaling=LINEAR))
    MedusaHeads({}, before.config, Signature.of(before)).check(model)

    def stored(context):
        config = dataclasses.replace(model.config, max_context=context)
        return {"model": as_json(identify(dataclasses.replace(model, config=config)))}

    # The release read this checkpoint with a context of 64.
    assert not differences(stored(64), {"model": identify(model)})
    assert differences(stored(128), {"model": identify(model)})
