"""Models from arrays in memory. The path for accelerators is run on the CPU."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import specdec
from specdec import SpecdecError
from specdec.checkpoints import arrays as from_memory
from specdec.checkpoints.export import export
from specdec.models import TransformerConfig, from_arrays, random_transformer
from tests.checkpoints import SETTINGS, write_checkpoint, write_tokenizer
from tests.models.passes import TOKENS, full_pass, need_kernels

FORMATS = [{}, {"dtype": "float32"}, {"dtype": "bfloat16"}]
FORMATS += [{"quantize": name} for name in ("int16", "int8", "int4")]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def write(family="llama", **options):
        folder = write_tokenizer(
            write_checkpoint(tmp_path_factory.mktemp(family), family, **options)
        )
        return folder, load_file(folder / "model.safetensors")

    return write


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(from_memory, "_has_accelerator", lambda: True)
    monkeypatch.setattr(from_memory, "to_host", lambda _: pytest.fail("It went to the host."))
    monkeypatch.setattr(from_memory, "read_weights", None)


def on_device(arrays):
    return {name: jnp.array(array) for name, array in arrays.items()}


def assert_same(model, other):
    assert jax.tree.structure(model) == jax.tree.structure(other)
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(other), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_format_has_the_bits_of_load(saved, dtype, options, native):
    if native:
        need_kernels()
    (folder, arrays), (later, newer) = saved(dtype=dtype), saved(dtype=dtype, seed=1)
    model = from_arrays(folder, arrays, native=native, **options)
    assert_same(model, specdec.load(folder, native=native, **options))
    assert_same(model.with_arrays(on_device(newer)), specdec.load(later, native=native, **options))
    assert model.info.tokenizer is not None and model.info.eos_ids == (2,)


@pytest.mark.slow
@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_the_devices_round_as_the_host_does(saved, options, request):
    (folder, arrays), (later, newer) = saved("qwen3_moe"), saved("qwen3_moe", seed=1)
    first, second = (specdec.load(x, native=False, **options) for x in (folder, later))
    request.getfixturevalue("as_on_an_accelerator")
    assert_same(from_arrays(folder, on_device(arrays), native=False, **options), first)
    assert_same(first.with_arrays(on_device(newer)), second)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*SETTINGS, "gemma3"])
def test_every_family_on_the_host_and_on_the_devices(saved, family, request):
    folder, arrays = saved(family)
    native, plain = specdec.load(folder), specdec.load(folder, native=False)
    assert_same(from_arrays(folder, arrays), native)
    assert_same(native.with_arrays(arrays), native)
    request.getfixturevalue("as_on_an_accelerator")
    assert_same(plain.with_arrays(on_device(arrays)), plain)


def test_float16_weights_stay_float16(saved):
    folder, arrays = saved()
    model = specdec.load(folder, dtype="float16")
    assert_same(from_arrays(folder, arrays, dtype="float16").with_arrays(arrays), model)


def test_the_format_stays_whatever_the_type_of_the_arrays(saved):
    need_kernels()
    (wide, floats), (narrow, halves) = saved(), saved(dtype="bfloat16")
    assert_same(specdec.load(wide).with_arrays(halves), specdec.load(narrow, dtype="float32"))
    rounded = specdec.load(narrow).with_arrays({k: x.astype(np.float64) for k, x in floats.items()})
    assert_same(rounded, specdec.load(wide, dtype="bfloat16"))


@pytest.mark.parametrize("where", ["host", "devices"])
def test_the_arrays_may_be_donated_afterwards(saved, where, request):
    folder, arrays = saved("qwen2")
    expected, given = specdec.load(folder, native=False), on_device(arrays)
    if where == "devices":
        request.getfixturevalue("as_on_an_accelerator")
    model = expected.with_arrays(given)
    jax.jit(lambda x: jax.tree.map(jnp.negative, x), donate_argnums=0)(given)
    assert all(array.is_deleted() for array in given.values())
    assert_same(model, expected)
    with pytest.raises(SpecdecError, match="has been deleted"):
        model.with_arrays(given)


def test_a_config_or_a_folder_without_weights_is_enough(saved, tmp_path):
    import transformers

    folder, arrays = saved("qwen2")
    (tmp_path / "config.json").write_text(text := (folder / "config.json").read_text())
    for config in (tmp_path, transformers.AutoConfig.from_pretrained(folder), json.loads(text)):
        model = from_arrays(config, arrays, native=False)
        assert_same(model, specdec.load(folder, native=False))
        assert (model.info.tokenizer, model.info.eos_ids) == (None, (2,))
    export(model, tmp_path)
    assert_same(specdec.load(tmp_path, native=False), model)


def test_a_saved_mask_is_left_out_as_in_load(saved):
    folder, arrays = saved("gpt_neox")
    mask = {"gpt_neox.layers.0.attention.bias": np.ones((1, 1, 4, 4), bool)}
    assert_same(from_arrays(folder, arrays | mask), specdec.load(folder))


def test_a_tied_table_may_come_under_either_name_or_both(saved):
    folder, arrays = saved(tie_word_embeddings=True)
    model, rest = specdec.load(folder), dict(arrays)
    table = rest.pop("model.embed_tokens.weight")
    for others in (arrays, rest):
        assert_same(model.with_arrays(others | {"lm_head.weight": table.copy()}), model)
    apart = arrays | {"lm_head.weight": table + 1}
    with pytest.raises(SpecdecError, match=r"'lm_head\.weight' differs"):
        model.with_arrays(apart)
    untied = from_arrays(folder, apart)
    assert not untied.with_arrays(arrays | {"lm_head.weight": table}).config.tied_head


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {k: x[k] for k in x if k != UP}, "lacks 'layers.1.mlp.up_proj.weight'"),
        (lambda x: x | {UP: x[UP].T}, r"up_proj.weight' has shape \(36, 53\)"),
        (lambda x: x | {"value_head.weight": x[UP]}, "no place for 'value_head.weight'"),
        (lambda x: x | {UP: x[UP].astype(np.int8)}, "up_proj.weight' must be an array of floats"),
        (lambda x: {"model": x}, "'model' must be an array of floats, not dict"),
        (lambda x: [*x.values()], "arrays must be a dict"),
    ],
)
def test_a_bad_array_is_refused_by_name(saved, change, message):
    folder, arrays = saved()
    model = specdec.load(folder)
    for make in (model.with_arrays, functools.partial(from_arrays, folder)):
        with pytest.raises(SpecdecError, match=message):
            make(change(arrays))
    assert_same(model, specdec.load(folder))


def test_models_that_cannot_take_arrays_say_why():
    with pytest.raises(SpecdecError, match=r"has no config\.json"):
        random_transformer(TransformerConfig()).with_arrays({})
    with pytest.raises(SpecdecError, match="published quantized"):
        specdec.load("tests/quantized/files/safetensors/awq").with_arrays({})


@pytest.mark.slow
def test_gradients_reach_the_arrays_by_their_names(saved):
    import torch

    from tests.checkpoints import reference_model

    folder, arrays = saved(tie_word_embeddings=True)
    model, tokens = specdec.load(folder, native=False), TOKENS[:1, :4]

    def loss(arrays, model):
        return jnp.square(full_pass(model.with_arrays(arrays), tokens)).mean()

    gradients, reference = jax.jit(jax.grad(loss))(arrays, model), reference_model(folder)
    reference(torch.tensor(tokens)).logits.square().mean().backward()
    for name, weight in reference.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-4, err_msg=name)
    with pytest.raises(SpecdecError, match="under one name"):
        jax.jit(loss)(arrays | {"lm_head.weight": arrays["model.embed_tokens.weight"]}, model)
