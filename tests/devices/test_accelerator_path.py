"""What runs on a TPU or GPU, as far as a CPU can check it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import specdec
from experiments.common import programs
from specdec import drafters
from specdec.decoding import parallel
from specdec.models import TransformerConfig, attention, random_transformer
from specdec.models.shapes import mixture
from specdec.ops.platforms import tuned
from tests.drafters.table import DRAFTERS
from tests.lowering import program_arguments
from tests.models.passes import TOKENS, full_pass

CONFIG = TransformerConfig(vocab_size=104, layers=1)


@pytest.mark.parametrize("name", DRAFTERS)
def test_every_drafter_exports_for_tpu_and_cuda(name):
    settings = dict(dtype="bfloat16", native=False, mesh="data=2,model=4")
    target = random_transformer(CONFIG, **settings)
    draft = random_transformer(CONFIG, quantize="int8", replicate=True, **settings)
    decoder, inputs = program_arguments(
        target, [[1]], drafter=DRAFTERS[name](target, draft), max_new_tokens=600
    )
    # Export refuses host callbacks, and custom calls that XLA does not keep stable.
    with tuned(forms="gpu"):
        export = jax.export.export(parallel.run, platforms=["tpu", "cuda"])
        exported = export(decoder, inputs)
    assert exported.nr_devices == 8
    assert "stablehlo.while" in exported.mlir_module()


def test_layers_in_host_memory_give_the_same_logits():
    hosted = random_transformer(CONFIG, native=False, on_host=True, mesh="model=2")
    assert hosted.params["layers"][0]["up"]["weight"].sharding.memory_kind == "pinned_host"
    expected = full_pass(random_transformer(CONFIG, native=False), TOKENS)
    np.testing.assert_allclose(full_pass(hosted, TOKENS), expected, atol=1e-4)


@pytest.mark.matrix
def test_a_cache_padded_for_a_tpu_gives_the_same_tokens(monkeypatch):
    def tokens():
        jax.clear_caches()
        target = random_transformer(CONFIG, native=False)
        prompt, drafter = np.resize(TOKENS, 500).tolist(), drafters.Recycling()
        result = specdec.generate(target, prompt, drafter=drafter, max_new_tokens=30)
        return target.init_cache(1, 9, 1).layers[0].keys.shape[2:], result.tokens

    plain_shape, expected = tokens()
    monkeypatch.setattr(attention, "is_on_tpu", lambda _: True)
    assert tokens() == ((128, 128), expected)
    assert plain_shape == (10, 16)
    jax.clear_caches()


def test_bfloat16_tables_give_the_logits_of_float32():
    config = dataclasses.replace(CONFIG, tied_head=True)
    low, full = (random_transformer(config, native=False, dtype=d) for d in ("bfloat16", "float32"))
    np.testing.assert_allclose(full_pass(low, TOKENS), full_pass(full, TOKENS), atol=0.3)


def test_the_audit_finds_each_fault():
    mesh = jax.sharding.Mesh(jax.devices(), ("model",))

    def step(i, carry):
        cache, weight = carry
        whole = jax.lax.with_sharding_constraint(weight, NamedSharding(mesh, P()))
        read = jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), jnp.float32), whole)
        return cache.T + read, weight + 1

    weight = jax.device_put(np.ones((16, 24), np.float32), NamedSharding(mesh, P("model")))
    loop = jax.jit(lambda n, *carry: jax.lax.fori_loop(0, n, step, carry))
    body = programs.instructions(loop.lower(3, jnp.ones((32, 32)), weight).compile().as_text())
    found = " ".join(programs.faults(body, [(32, 32)], [(16, 24)]))
    assert all(fault in found for fault in ("copies a cache", "gathers weights", "calls the host"))


@pytest.mark.parametrize("replicate", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_the_kernels_run_on_each_device_of_a_mesh(replicate):
    config = mixture(CONFIG, 64, 4, 2)
    settings = dict(native=False, mesh="data=2,model=2", replicate=replicate)
    prompts, options = [[1, 2, 3] * 15, [4]], dict(drafter=drafters.Lookup(), max_new_tokens=8)
    expected = specdec.generate(random_transformer(config, native=False), prompts, **options)
    with tuned(forms="gpu", kernels="triton"):
        target = random_transformer(config, **settings)
        assert "tree_attention" in str(full_pass.trace(target, TOKENS).jaxpr)
        found = specdec.generate(target, prompts, **options)
    assert [x.tokens for x in found] == [x.tokens for x in expected]


def test_the_attention_kernel_runs_in_a_callers_shard_map():
    target, tokens = random_transformer(CONFIG, native=False), np.arange(16).reshape(8, 2)

    def answer(target, tokens):
        return specdec.decode(target, tokens, max_new_tokens=4).tokens

    mesh, expected = jax.sharding.Mesh(jax.devices(), ("rows",)), answer(target, tokens)
    mapped = jax.shard_map(answer, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))
    with tuned(forms="gpu", kernels="triton"):
        np.testing.assert_array_equal(jax.jit(mapped)(target, tokens), expected)
