"""Loading and saving mixtures of experts. tests/loading/test_families.py compares their logits."""

import tracemalloc

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specdec
from specdec import SpecdecError
from specdec.checkpoints.export import export
from specdec.checkpoints.families import read_blueprint
from specdec.models.config import declare_parameters
from specdec.models.precision import Precision
from tests.checkpoints import (
    SETTINGS,
    edit_json,
    edit_tensors,
    reference_logits,
    reference_model,
    write_checkpoint,
    write_mxfp4,
)
from tests.models.passes import TOKENS, full_pass

QWEN3_30B = dict(
    model_type="qwen3_moe",
    vocab_size=151_936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=48,
    num_attention_heads=32,
    head_dim=128,
)
MIXTRAL_8X7B = dict(
    model_type="mixtral",
    vocab_size=32_000,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
)
GPT_OSS_20B = dict(
    model_type="gpt_oss",
    vocab_size=201_088,
    hidden_size=2880,
    intermediate_size=2880,
    num_hidden_layers=24,
    num_attention_heads=64,
    num_local_experts=32,
    quantization_config={"quant_method": "mxfp4"},
)
MIXTURES = ["qwen3_moe", "mixtral", "gpt_oss"]


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, first.params, second.params)


@pytest.mark.parametrize(
    ("config", "total", "active"),
    [(QWEN3_30B, 30_532_122_624, 3.3e9), (MIXTRAL_8X7B, 46_702_792_704, 12.9e9)],
)
def test_real_shapes_have_the_published_number_of_weights(config, total, active):
    parameters = jax.tree.leaves(declare_parameters(read_blueprint(config).config))
    assert sum(each.size for each in parameters) == total
    assert sum(each.size * each.active for each in parameters) == pytest.approx(active, rel=0.02)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "jamba"])
def test_experts_may_be_stored_apart_or_stacked(tmp_path, family):
    apart, stacked = write_checkpoint(tmp_path / "apart", family), tmp_path / "stacked"
    reference_model(apart).save_pretrained(stacked, save_original_format=False)
    for folder in (apart, stacked):
        names = load_file(folder / "model.safetensors")
        assert any(name.endswith("gate_up_proj") for name in names) == (folder == stacked)
    assert_same_weights(specdec.load(stacked), specdec.load(apart))


@pytest.mark.parametrize("family", MIXTURES)
def test_an_export_is_the_checkpoint_again(tmp_path, family):
    base = write_checkpoint(tmp_path / "base", family)
    export(specdec.load(base, native=False), tmp_path)
    tensors = (load_file(folder / "model.safetensors") for folder in (tmp_path, base))
    jax.tree.map(np.testing.assert_array_equal, *tensors)


@pytest.mark.parametrize(("native", "quantize"), [(None, None), (False, "int4")])
def test_offloaded_experts_are_the_same(tmp_path, native, quantize):
    base = write_checkpoint(tmp_path / "base", "qwen3_moe")
    options = dict(native=native, quantize=quantize)
    paged = specdec.load(base, offload=tmp_path, **options)
    assert_same_weights(paged, specdec.load(base, **options))


def test_loading_holds_one_expert_at_a_time(tmp_path):
    sizes = dict(num_hidden_layers=1, hidden_size=192, moe_intermediate_size=64, num_experts=256)
    write_checkpoint(tmp_path, "qwen3_moe", **sizes)
    tracemalloc.start()
    model = specdec.load(tmp_path, quantize="int8")
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    smaller_stack = 4 * 256 * 64 * 192
    assert kept > model.nbytes / 2
    assert peak - kept < smaller_stack / 2


@pytest.mark.slow
@pytest.mark.parametrize("family", MIXTURES)
def test_int8_stays_close(tmp_path, family):
    write_checkpoint(tmp_path, family)
    exact, model = (specdec.load(tmp_path, quantize=quantize) for quantize in (None, "int8"))
    logits = np.asarray(full_pass(exact, TOKENS))
    errors = np.abs(full_pass(model, TOKENS) - logits)
    # Rounding may change a token's experts, so a few logits move far.
    assert 0 < np.median(errors) < 0.06 * logits.std()


@pytest.mark.slow
def test_a_quantized_mixture_drafts_for_itself(tmp_path):
    write_checkpoint(tmp_path, "qwen3_moe")
    target, draft = (specdec.load(tmp_path, quantize=quantize) for quantize in ("int8", "int4"))
    options = dict(sampling=specdec.Sampling(0.7), seed=0, max_new_tokens=24, eos_ids=())
    fast = specdec.generate(target, [5, 17], drafter=specdec.drafters.DraftTree(draft), **options)
    assert fast.tokens == specdec.generate(target, [5, 17], **options).tokens
    assert 0 < fast.stats.accepted < fast.stats.drafted


def test_gpt_oss_20b_stays_as_small_as_it_is_published():
    recipes, precision = (
        jax.tree.leaves(read_blueprint(GPT_OSS_20B).recipes()),
        Precision(True, None, None),
    )
    assert sum(recipe.parameter.size for recipe in recipes) == 20_914_757_184
    # The files take 13.8 GB, with 8 bits for each scale where specdec has 16.
    assert (
        sum(precision.nbytes(recipe.parameter, recipe.dtype(None)) for recipe in recipes) < 14.5e9
    )


def test_mxfp4_gives_the_logits_of_transformers(tmp_path):
    published, dequantized = write_mxfp4(tmp_path / "published", tmp_path / "dequantized")
    model = specdec.load(published)
    logits = full_pass(model, TOKENS)
    np.testing.assert_allclose(logits, reference_logits(dequantized, TOKENS), atol=5e-5)
    if model.native:
        assert model.params["layers"][0]["experts_up"]["weight"].format == "mxfp4"
    assert_same_weights(specdec.load(published, offload=tmp_path), model)
    small = specdec.load(published, native=False, quantize="int8")
    assert small.params["layers"][0]["experts_down"]["weight"].format == "mxfp4"

    # Training needs float32, and saves the dequantized layout.
    export(specdec.load(published, native=False, dtype="float32"), tmp_path)
    assert_same_weights(specdec.load(tmp_path), specdec.load(dequantized))

    edit_json(published / "config.json", drop=["quantization_config"])
    with pytest.raises(SpecdecError, match=r"quantized by another tool.*U8"):
        specdec.load(published)


def test_a_missing_expert_is_named(tmp_path):
    write_checkpoint(tmp_path, "mixtral")
    lost = "model.layers.1.block_sparse_moe.experts.3.w2.weight"
    edit_tensors(tmp_path, lambda tensors: {k: x for k, x in tensors.items() if k != lost})
    with pytest.raises(SpecdecError, match=r"lacks .*experts\.3\.w2"):
        specdec.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok must be from 1 to 4"),
        ("qwen3_moe", {"mlp_only_layers": "0"}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "shared_expert"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "another tool.*'awq'"),
        ("gpt_oss", GPT_OSS_20B | {"intermediate_size": 40}, "multiples of 32"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(family, fields, message):
    with pytest.raises(SpecdecError, match=message):
        read_blueprint({"model_type": family} | SETTINGS[family] | fields)
