"""Rope scaling extends the context, and what was stored for the shorter one still fits."""

import dataclasses

import numpy as np
import pytest

import specdec
from specdec import drafters
from specdec.checkpoints.families import read_blueprint
from specdec.models.heads import MedusaHeads, Signature
from specdec.storage.identity import as_json, differences
from specdec.training.runs import identify
from tests.checkpoints import edit_json, reference_logits, reference_model, write_checkpoint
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


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "llama"], ids=["longrope", "dynamic"])
def test_beyond_the_original_context_the_tokens_are_those_of_transformers(family, tmp_path):
    import torch

    fields = PHI if family == "phi3" else {"rope_scaling": DYNAMIC, "max_position_embeddings": 16}
    rescale(write_checkpoint(tmp_path, family), **fields, sliding_window=None)
    model, text, lengths = specdec.load(tmp_path), TOKENS[0].tolist(), [9, 16, 17, 24]
    prompts, expected = [text[:length] for length in lengths], []
    for prompt in prompts:
        # A new model each time, since it remembers the longest text that it has seen.
        found = reference_model(tmp_path).generate(
            torch.tensor([prompt]),
            max_new_tokens=14,
            do_sample=False,
            eos_token_id=[],
            pad_token_id=0,
            attention_mask=torch.ones(1, len(prompt)),
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs = torch.cat(found.logits).log_softmax(-1).max(-1).values
        expected.append((found.sequences[0, len(prompt) :].tolist(), logprobs.numpy()))

    options = dict(drafter=drafters.DraftModel(model), max_new_tokens=14)
    # One after the other, so that each could reuse the prompt before it.
    results = specdec.generate(model, prompts, batch_size=1, eos_ids=(), **options)
    decoded = specdec.decode(model, np.array([text[:24]] * 4), lengths, **options)
    for row, (tokens, logprobs) in enumerate(expected):
        assert results[row].tokens == decoded.tokens[row, :14].tolist() == tokens, row
        scored = specdec.score(model, prompts[row], tokens)
        for own in (results[row].logprobs, decoded.logprobs[row, :14], scored.logprobs):
            np.testing.assert_allclose(own, logprobs, atol=1e-4)
    assert results[0].stats.accepted > 4
    assert [x.stats.reused_tokens for x in results] == [0, 8, *[16 * (family == "phi3")] * 2]
    rounds = specdec.rounds(model, prompts[0], eager=False, eos_ids=(), max_new_tokens=14)
    assert [token for each in rounds for token in each.tokens] == expected[0][0]
    if family == "phi3":
        whole = full_pass(model, TOKENS)[:, :16]
        np.testing.assert_allclose(whole, reference_logits(tmp_path, TOKENS[:, :16]), atol=5e-5)


def test_heads_and_runs_outlive_a_longer_context(tmp_path):
    before = specdec.load(write_checkpoint(tmp_path))
    model = specdec.load(rescale(tmp_path, rope_scaling=LINEAR))
    MedusaHeads({}, before.config, Signature.of(before)).check(model)

    def stored(context):
        config = dataclasses.replace(model.config, max_context=context)
        return {"model": as_json(identify(dataclasses.replace(model, config=config))).split()[0]}

    # The release read this checkpoint with a context of 64.
    assert not differences(stored(64), {"model": identify(model)})
    assert differences(stored(128), {"model": identify(model)})
