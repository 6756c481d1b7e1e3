"""Loading and saving mixtures of experts. tests/io/test_families.py compares their logits."""

import tracemalloc

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specdec
from specdec import SpecdecError
from specdec.io.export import export
from specdec.io.families import read_blueprint
from specdec.models.config import declare_parameters
from tests.checkpoints import SETTINGS, edit_tensors, reference_model, write_checkpoint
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


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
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
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_int8_stays_close(tmp_path, family):
    write_checkpoint(tmp_path, family)
    exact, model = (specdec.load(tmp_path, quantize=quantize) for quantize in (None, "int8"))
    errors = np.abs(full_pass(model, TOKENS) - np.asarray(full_pass(exact, TOKENS)))
    # Rounding may change a token's experts, so a few logits move far.
    assert 0 < np.median(errors) < 0.05


@pytest.mark.slow
def test_a_quantized_mixture_drafts_for_itself(tmp_path):
    write_checkpoint(tmp_path, "qwen3_moe")
    target, draft = (specdec.load(tmp_path, quantize=quantize) for quantize in ("int8", "int4"))
    options = dict(sampling=specdec.Sampling(0.7), seed=0, max_new_tokens=24, eos_ids=())
    fast = specdec.generate(target, [5, 17], drafter=specdec.drafters.DraftTree(draft), **options)
    assert fast.tokens == specdec.generate(target, [5, 17], **options).tokens
    assert 0 < fast.stats.accepted < fast.stats.drafted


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
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(family, fields, message):
    with pytest.raises(SpecdecError, match=message):
        read_blueprint({"model_type": family} | SETTINGS[family] | fields)
