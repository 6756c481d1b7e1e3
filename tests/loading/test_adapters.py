"""LoRA adapters, against peft's own forward pass."""

import functools
import shutil
import warnings

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specdec
from specdec import SpecdecError, drafters, load
from specdec.checkpoints.export import export
from specdec.methods.setups import Setup
from tests.checkpoints import edit_json, reference_model, write_checkpoint, write_tokenizer
from tests.loading.test_experts import write_mxfp4
from tests.models.passes import TOKENS, full_pass

TIED = dict(tie_word_embeddings=True)
MLP, STACKS = ["gate_proj", "up_proj", "down_proj"], ["experts.gate_up_proj", "experts.down_proj"]
# The family, its settings, and those of the adapter.
VARIANTS = {
    "plain": ("llama", {}, dict(target_modules="all-linear")),
    "patterns": (
        "llama",
        {},
        dict(
            target_modules=["q_proj", "v_proj", "down_proj", "lm_head", "embed_tokens"],
            use_rslora=True,
            rank_pattern={"v_proj": 2},
            alpha_pattern={r"^model\.layers\.1\.mlp\.down_proj": 11, "q_proj": 1},
        ),
    ),
    "dora": ("llama", {}, dict(target_modules=["k_proj", "embed_tokens"], use_dora=True)),
    "whole modules": ("llama", TIED, dict(modules_to_save=["embed_tokens", "norm"])),
    "a tied table": ("llama", TIED, dict(target_modules=["embed_tokens"])),
    "fused": ("phi3", {}, dict(target_modules=["qkv_proj", "gate_up_proj"])),
    "inputs first": (
        "gpt2",
        {},
        dict(target_modules=["c_attn", "c_proj"], bias="all", use_dora=True),
    ),
    "multimodal": ("gemma3", {}, dict(target_modules=["q_proj", "embed_tokens"])),
    "experts": ("qwen3_moe", {}, dict(target_modules=["q_proj", *MLP])),
    "experts and router": (
        "mixtral",
        {},
        dict(target_modules=[], target_parameters=["gate.weight", *STACKS], use_rslora=True)
        | dict(alpha_pattern={"down_proj": 2}),
    ),
    "one stack": ("qwen3_5_moe_text", {}, dict(target_modules=[], target_parameters=STACKS[:1])),
    "experts with inputs first": ("gpt_oss", {}, dict(target_modules=[], target_parameters=STACKS)),
}


def write_adapter(folder, base, *, vocab_size=None, **settings):
    """Saves an adapter whose every weight is random, and returns peft's logits."""
    import peft
    import torch

    torch.manual_seed(0)
    model = reference_model(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)
        model = peft.get_peft_model(model, config).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.copy_((weight if weight.ndim == 1 else 0) + 0.1 * torch.randn(weight.shape))
        model.save_pretrained(folder)
        return model(torch.tensor(TOKENS)).logits.numpy()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("base"), dtype="bfloat16"))


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, write_adapter(folder, base, target_modules="all-linear")


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "adapter")


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, first.params, second.params)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_peft(tmp_path, variant):
    family, own, settings = VARIANTS[variant]
    base = write_checkpoint(tmp_path / "base", family, **own)
    expected = write_adapter(tmp_path / "adapter", base, **settings)
    np.testing.assert_allclose(full_pass(load(tmp_path / "adapter"), TOKENS), expected, atol=5e-5)
    assert abs(full_pass(load(base), TOKENS) - expected).max() > 0.1


def test_experts_of_an_older_peft_have_their_factors_the_other_way_round(tmp_path):
    base, adapter = write_checkpoint(tmp_path / "base", "qwen3_moe"), tmp_path / "adapter"
    write_adapter(adapter, base, target_modules=[], target_parameters=STACKS)
    wanted, new, old = load(adapter), load_file(adapter / "adapter_model.safetensors"), {}
    for a, b in ((name, name.replace("_A", "_B")) for name in new if "lora_A" in name):
        (size, inputs), outputs = new[a].shape, len(new[b])
        old[a] = new[b].reshape(outputs, 4, -1).transpose(2, 1, 0).reshape(size, outputs).copy()
        old[b] = new[a].reshape(-1, 4, inputs).transpose(2, 1, 0).reshape(inputs, size).copy()
    save_file(old, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", peft_version="0.18.1")
    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    close(full_pass(load(adapter), TOKENS), full_pass(wanted, TOKENS))


def test_another_base_can_be_named(base, adapter):
    wanted = load(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/gone", revision="v1")
    with pytest.raises(SpecdecError, match="option `base`"):
        load(adapter)
    assert_same_weights(load(adapter, base=base), wanted)
    assert_same_weights(Setup(str(adapter), base=str(base)).load_target(), wanted)
    with pytest.raises(SpecdecError, match="only to an adapter"):
        load(base, base=base)


def test_bfloat16_stays_unless_float32_is_asked_for(base, original):
    folder, expected = original
    exact = full_pass(load(folder, dtype="float32"), TOKENS)
    np.testing.assert_allclose(exact, expected, atol=5e-5)
    assert load(folder).nbytes == load(base).nbytes


def test_added_tokens_and_the_adapters_tokenizer_survive_an_export(base, tmp_path):
    expected = write_adapter(tmp_path, base, vocab_size=104, target_modules=["q_proj"])
    assert not load(tmp_path).info.tokenizer.has_chat_template
    write_tokenizer(tmp_path, chat_template="{{ messages[0].content }}")
    (out := tmp_path / "out").mkdir()
    export(load(tmp_path, native=False), out)
    model = load(out)
    assert (model.info.tokenizer.has_chat_template, model.info.eos_ids) == (True, (2,))
    np.testing.assert_allclose(full_pass(model, TOKENS), expected, atol=5e-5)


def test_quantizing_comes_after_merging(adapter, tmp_path):
    export(load(adapter, native=False), tmp_path)
    assert_same_weights(load(adapter, quantize="int8"), load(tmp_path, quantize="int8"))


def test_an_offloaded_file_follows_the_adapter(base, adapter, tmp_path):
    def check():
        for name in (base, adapter):
            assert_same_weights(load(name, offload=tmp_path / "paged"), load(name))

    check()
    edit_json(adapter / "adapter_config.json", lora_alpha=1)
    check()
    path = adapter / "adapter_model.safetensors"
    save_file({name: 2 * values for name, values in load_file(path).items()}, path)
    check()


@pytest.mark.slow
def test_an_adapted_model_drafts_for_its_base(base, adapter):
    edit_json(adapter / "adapter_config.json", lora_alpha=0.1)
    target, options = load(base), dict(max_new_tokens=20, eos_ids=())
    fast = specdec.generate(target, [5, 6], drafter=drafters.DraftModel(load(adapter)), **options)
    assert fast.tokens == specdec.generate(target, [5, 6], **options).tokens
    assert fast.stats.accepted > 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type must be one of LORA, not 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication.*merge_and_unload"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"use_dora": True}, "do not fit"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "/gone/model"}, "base model of the adapter.*/gone/model"),
    ],
)
def test_what_cannot_be_merged_is_named(adapter, fields, message):
    edit_json(adapter / "adapter_config.json", **fields)
    with pytest.raises(SpecdecError, match=message):
        load(adapter)


def test_a_wrong_base_and_pickles_are_named(adapter, tmp_path):
    for base, message in {
        adapter: "an adapter itself",
        write_checkpoint(tmp_path / "wider", intermediate_size=54): "do not fit",
        write_checkpoint(tmp_path / "shallower", num_hidden_layers=1): "shallower lacks",
    }.items():
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(SpecdecError, match=message):
            load(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(SpecdecError, match="only as pickle"):
        load(adapter)


def test_only_the_adapted_experts_leave_mxfp4(tmp_path):
    published, dequantized = write_mxfp4(tmp_path / "published", tmp_path / "dequantized")
    settings = dict(target_modules=[], target_parameters=[f"1.mlp.{name}" for name in STACKS])
    expected = write_adapter(tmp_path / "adapter", dequantized, **settings)
    exact = load(tmp_path / "adapter", base=published, dtype="float32")
    np.testing.assert_allclose(full_pass(exact, TOKENS), expected, atol=5e-5)
    layers = load(tmp_path / "adapter", base=published).params["layers"]
    formats = [getattr(layer["experts_up"]["weight"], "format", None) for layer in layers]
    assert formats[0] == "mxfp4" != formats[1]
