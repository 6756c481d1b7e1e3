import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec.checkpoints.loading import load
from specdec.checkpoints.tensors import INDEX, StoredTensor
from specdec.errors import SpecdecError
from specdec.models.devices import DeviceFacts, assuming
from specdec.models.precision import Precision
from specdec.storage import memory
from tests.checkpoints import edit_json, edit_tensors, reference_logits, write_checkpoint
from tests.models.passes import TOKENS, full_pass, need_kernels

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my model")


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}


def assert_same_model(first, second):
    assert first.config == second.config
    jax.tree.map(np.testing.assert_array_equal, first.params, second.params)


@pytest.mark.parametrize("tied", [False, True])
def test_shards_give_the_same_model(tmp_path, tied):
    single = write_checkpoint(tmp_path / "single", tie_word_embeddings=tied)
    sharded = write_checkpoint(tmp_path / "sharded", tie_word_embeddings=tied, shard="20KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert_same_model(load(single), load(sharded))
    assert ("head" in load(sharded).params) != tied


def test_a_tied_table_is_kept_once_under_either_name_or_both(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, without(HEAD))
    expected = load(folder)
    edit_tensors(folder, lambda tensors: tensors | {HEAD: tensors[EMBEDDING]})
    assert_same_model(load(folder), expected)
    edit_tensors(folder, without(EMBEDDING))
    assert_same_model(load(folder), expected)


def test_a_head_that_differs_is_used_even_if_the_config_says_tied(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    expected = reference_logits(folder, TOKENS)
    np.testing.assert_allclose(full_pass(load(folder), TOKENS), expected, atol=5e-5)


def test_gpt2_loads_without_its_prefix_and_with_saved_masks(tmp_path):
    expected = load(write_checkpoint(tmp_path, "gpt2"))
    masks = {"h.0.attn.bias": np.ones((1, 1, 64, 64), bool), "h.1.attn.masked_bias": np.ones(())}
    edit_tensors(tmp_path, lambda t: {k.removeprefix("transformer."): t[k] for k in t} | masks)
    assert_same_model(load(tmp_path), expected)
    assert np.all(expected.params["layers"][0]["qkv"]["bias"])


@pytest.mark.parametrize(
    ("saved", "dtype", "kept"),
    [("bfloat16", None, "bfloat16"), ("bfloat16", jnp.float32, "float32")]
    + [(saved, None, "float32") for saved in ("float16", "float64")],
)
def test_the_kernels_lose_none_of_a_checkpoints_precision(tmp_path, saved, dtype, kept):
    need_kernels()
    model = load(write_checkpoint(tmp_path, dtype=saved), dtype=dtype)
    assert (model.params["layers"][0]["qkv"]["weight"].format, model.dtype) == (kept, "float32")
    expected = reference_logits(tmp_path, TOKENS)
    np.testing.assert_allclose(full_pass(model, TOKENS), expected, atol=5e-5)


def test_xla_defaults_to_float32_on_the_cpu_and_bfloat16_elsewhere(monkeypatch):
    assert Precision.choose(None, None, False) == Precision(False, "float32", None)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert Precision.choose(None, None, None) == Precision(False, "bfloat16", None)
    with pytest.raises(SpecdecError, match="only on the CPU"):
        Precision.choose(None, None, True)


@pytest.mark.parametrize(("quantize", "most_error"), [("int8", 0.05), ("int4", 0.5)])
def test_quantized_models_are_smaller_and_close(original, quantize, most_error):
    full, small = load(original), load(original, quantize=quantize)
    modules = (
        *map(small.params["layers"][1].get, ("qkv", "out", "up", "down")),
        small.params["head"],
    )
    bits = [int(module["weight"].format[-1]) for module in modules]
    assert bits == (
        [8] * 5 if quantize == "int8" else [5, 4, 4, 5, 6] if small.native else [4, 4, 4, 4, 8]
    )
    assert small.nbytes < full.nbytes / 2
    expected = np.asarray(full_pass(full, TOKENS))
    assert 0 < np.std(np.asarray(full_pass(small, TOKENS)) - expected) < most_error * expected.std()


def test_info_has_the_checkpoints_own_eos_ids(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 3, 7, 50256])
    info = load(folder).info
    assert (info.name, info.tokenizer, info.eos_ids) == (str(folder), None, (7, 3))
    (folder / "generation_config.json").unlink()
    assert load(folder).info.eos_ids == (2,)
    edit_json(folder / "config.json", eos_token_id=None)
    assert load(folder).info.eos_ids == ()
    edit_json(folder / "config.json", eos_token_id="</s>")
    with pytest.raises(SpecdecError, match="eos_token_id must be an id"):
        load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(original, folder, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert load(folder).config == load(original).config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(HEAD), "lacks 'lm_head.weight'"),
        (lambda t: t | {"model.layers.0.mlp.up_proj.bias": np.ones(53)}, "no place.*up_proj.bias"),
        (lambda t: t | {"norm.weight": t["model.norm.weight"]}, "no place for 'model.norm.weight'"),
        (lambda t: t | {HEAD: t[HEAD].reshape(36, 101)}, r"\(36, 101\).*implies \(101, 36\)"),
        (lambda t: t | {HEAD: t[HEAD].astype(np.int8)}, "another tool.*I8"),
    ],
)
def test_tensors_that_do_not_fit_are_named(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(SpecdecError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data[:100], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", None, "neither model.safetensors nor"),
        ("config.json", lambda data: data[:-9], "config.json: it is not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b"{}", "config.json of .*model_type None"),
        ("config.json", lambda data: b"\x80", "Cannot read"),
        ("config.json", None, "has no config.json"),
    ],
)
def test_damaged_and_missing_files_are_named(folder, file, change, message):
    if change:
        (folder / file).write_bytes(change((folder / file).read_bytes()))
    else:
        (folder / file).unlink()
    with pytest.raises(SpecdecError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        (["a.safetensors", "gone.safetensors"], "gone.safetensors is missing"),
        (["a.safetensors", "b.safetensors"], "also in a.safetensors"),
        (["../a.safetensors"], "in the same folder"),
        ([], "no weight_map"),
    ],
)
def test_a_bad_index_is_refused(folder, shards, message):
    first = (folder / "model.safetensors").rename(folder / "a.safetensors")
    shutil.copy(first, folder / "b.safetensors")
    edit_json(folder / INDEX, weight_map=dict(enumerate(shards)))
    with pytest.raises(SpecdecError, match=message):
        load(folder)


def test_pickles_are_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SpecdecError, match=r"only as pickle.*save_pretrained"):
        load(folder)


def test_a_model_too_large_is_refused_before_any_tensor_is_read(original, monkeypatch):
    limit = load(original).nbytes - 1
    monkeypatch.setattr(memory, "cgroup_headroom", lambda: [limit])
    assert load(original, quantize="int8").nbytes < limit
    monkeypatch.delattr(StoredTensor, "read")
    with pytest.raises(SpecdecError, match=r"GB is available\. Use quantize='int8'"):
        load(original)


def test_a_gpu_without_bfloat16_takes_float16_weights_and_caches(original, monkeypatch):
    wide = load(original, native=False)
    with pytest.raises(SpecdecError, match="no float16"):
        load(original, dtype="float16", native=True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with assuming(DeviceFacts(50, has_bfloat16=False)):
        narrow = load(original)
    weight, cache = narrow.params["layers"][0]["up"]["weight"], narrow.init_cache(1, 8, 1)
    assert weight.dtype == cache.layers[0].keys.dtype == "float16" != narrow.dtype
    monkeypatch.undo()
    np.testing.assert_allclose(full_pass(narrow, TOKENS), full_pass(wide, TOKENS), atol=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float64"},
        {"dtype": 3},
        {"quantize": "int2"},
        {"quantize": True},
        {"revision": "main"},
        {"native": "yes"},
    ],
    ids=str,
)
def test_bad_settings_are_named(original, settings):
    with pytest.raises(SpecdecError, match=next(iter(settings))):
        load(original, **settings)


def test_the_model_must_be_a_name_or_a_folder(original):
    for name in (None, "", original / "model.safetensors"):
        with pytest.raises(SpecdecError, match="folder"):
            load(name)
