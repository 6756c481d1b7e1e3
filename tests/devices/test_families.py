"""Whole decodes of every family on a mesh."""

import jax
import numpy as np
import pytest

import specdec
from specdec import drafters
from specdec.decoding import parallel
from tests.checkpoints import GEMMA4_EXPERTS, SETTINGS, reference_logits, write_checkpoint
from tests.loading.test_adapters import write_adapter
from tests.lowering import program_arguments
from tests.models.passes import TOKENS, full_pass

pytestmark = pytest.mark.matrix
MESH = "data=2,model=4"


@pytest.mark.parametrize("family", SETTINGS)
def test_it_exports_for_tpu_and_cuda_as_target_and_draft(tmp_path, family):
    model = specdec.load(write_checkpoint(tmp_path, family), dtype="bfloat16", mesh=MESH)
    decoder, inputs = program_arguments(model, [[1]], drafter=drafters.DraftTree(model))
    exported = jax.export.export(parallel.run, platforms=["tpu", "cuda"])(decoder, inputs)
    assert exported.nr_devices == 8
    assert "stablehlo.while" in exported.mlir_module()


def test_an_adapter_is_merged_into_each_shard_of_fused_matrices(tmp_path):
    base = write_checkpoint(tmp_path / "base", "phi3")
    expected = write_adapter(tmp_path, base, target_modules="all-linear")
    logits = full_pass(specdec.load(tmp_path, mesh=MESH, native=False), TOKENS)
    np.testing.assert_allclose(logits, expected, atol=5e-5)


def test_gemma4_with_every_feature_runs_on_a_mesh_and_in_int8(tmp_path):
    """All experts are chosen, so that rounding cannot change which."""
    settings = GEMMA4_EXPERTS | SETTINGS["gemma4_text"] | dict(top_k_experts=5)
    write_checkpoint(tmp_path, "gemma4", **settings | dict(max_position_embeddings=256))
    expected, target = reference_logits(tmp_path, TOKENS), specdec.load(tmp_path, mesh=MESH)
    np.testing.assert_allclose(full_pass(target, TOKENS), expected, atol=2e-4)
    for mesh in (None, MESH):
        error = full_pass(specdec.load(tmp_path, quantize="int8", mesh=mesh), TOKENS) - expected
        assert 0.001 < error.std() / expected.std() < 0.1

    prompts = [[5, 17, 40, 3], [7]]
    options = dict(sampling=specdec.Sampling(0.7), seed=0, max_new_tokens=200, eos_ids=())
    plain = specdec.generate(specdec.load(tmp_path), prompts, **options)
    drafter = drafters.DraftTree(specdec.load(tmp_path, quantize="int8", mesh=MESH))
    fast = specdec.generate(target, prompts, drafter=drafter, **options)
    assert [result.tokens for result in fast] == [result.tokens for result in plain]
    assert all(result.stats.tokens_per_round > 2 for result in fast)


@pytest.mark.parametrize("family", ["mamba", "jamba", "qwen3_5_moe"])
def test_a_sharded_state_rolls_back(tmp_path, family):
    folder, prompts = write_checkpoint(tmp_path, family), [[5, 17, 40, 3], [7], [9, 9]]
    options = dict(sampling=specdec.Sampling(0.7), seed=0, max_new_tokens=24, eos_ids=())
    plain = specdec.generate(specdec.load(folder), prompts, **options)
    draft = specdec.load(folder, quantize="int4", native=False, mesh=MESH, replicate=True)
    target = specdec.load(folder, mesh=MESH)
    fast = specdec.generate(target, prompts, drafter=drafters.DraftTree(draft), **options)
    assert [result.tokens for result in fast] == [result.tokens for result in plain]
    assert all(0 < result.stats.accepted < result.stats.drafted for result in fast)
