"""Tiny random checkpoints that transformers writes, and its logits for them."""

import copy
import json
import shutil

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from specdec.checkpoints.families.multimodal import MULTIMODAL

VOCAB = 101
CONTEXT = 64

_SIZES = dict(
    vocab_size=VOCAB,
    hidden_size=36,
    intermediate_size=53,
    num_hidden_layers=2,
    num_attention_heads=6,
    max_position_embeddings=CONTEXT,
    bos_token_id=1,
    eos_token_id=2,
)
_GROUPED = _SIZES | dict(num_key_value_heads=2, head_dim=10)
_GEMMA = _GROUPED | dict(sliding_window=8, query_pre_attn_scalar=7)
_HYBRID = _GROUPED | dict(head_dim=16, layer_types=["linear_attention", "full_attention"])
_HYBRID |= dict(linear_num_key_heads=3, linear_num_value_heads=6)
_HYBRID |= dict(linear_key_head_dim=9, linear_value_head_dim=11)
_SPARSE_HYBRID = _HYBRID | dict(num_experts=5, num_experts_per_tok=3, moe_intermediate_size=41)
_SPARSE_HYBRID |= dict(shared_expert_intermediate_size=29)
SETTINGS = {
    "llama": _GROUPED,
    "mistral": _GROUPED | dict(sliding_window=8),
    "qwen2": _SIZES | dict(num_key_value_heads=3),
    "qwen3": _GROUPED,
    "qwen3_moe": _GROUPED
    | dict(num_experts=5, num_experts_per_tok=3, moe_intermediate_size=41, norm_topk_prob=True),
    "mixtral": _GROUPED | dict(sliding_window=8, num_local_experts=4),
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _SPARSE_HYBRID,
    "qwen3_next": _SPARSE_HYBRID | dict(norm_topk_prob=False),
    "gemma2": _GEMMA | dict(attn_logit_softcapping=2.0, final_logit_softcapping=5.0),
    "gemma3_text": _GEMMA | dict(layer_types=["sliding_attention", "full_attention"]),
    "phi3": _SIZES
    | dict(num_key_value_heads=2, sliding_window=8, pad_token_id=0)
    | dict(partial_rotary_factor=0.7),
    "smollm3": _GROUPED
    | dict(no_rope_layer_interval=2, use_sliding_window=True, sliding_window=8, pad_token_id=0),
    # As E2B: per-layer inputs, and two layers that share the keys and values of the first two.
    "gemma4_text": _GROUPED
    | dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2)
    | dict(sliding_window=8, global_head_dim=16, final_logit_softcapping=5.0)
    | dict(hidden_size_per_layer_input=7, vocab_size_per_layer_input=VOCAB)
    | dict(num_kv_shared_layers=2, use_double_wide_mlp=True),
    "gemma4_unified_text": _GROUPED
    | dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
    | dict(global_head_dim=16, attention_k_eq_v=True, num_global_key_value_heads=1),
    "gpt2": dict(
        vocab_size=VOCAB,
        n_embd=36,
        n_layer=2,
        n_head=3,
        n_positions=CONTEXT,
        bos_token_id=2,
        eos_token_id=2,
    ),
    "gpt_neox": _SIZES | dict(num_attention_heads=2),
    "gpt_oss": _GROUPED
    | dict(hidden_size=64, intermediate_size=96, sliding_window=8)
    | dict(num_local_experts=5, num_experts_per_tok=2, swiglu_limit=1.5),
    "mamba": dict(vocab_size=VOCAB, hidden_size=35, num_hidden_layers=2, state_size=5),
    # A state space with experts, and then attention with one MLP.
    "jamba": _SIZES
    | dict(num_key_value_heads=2, mamba_d_state=5, attn_layer_period=2, attn_layer_offset=1)
    | dict(num_experts=3, expert_layer_offset=0),
}
_TOWER = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
_QWEN_TOWER = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=2, patch_size=2)
_QWEN_TOWER |= dict(out_hidden_size=36, num_position_embeddings=4)
# The outer config of a multimodal checkpoint. Its text model gets the settings above.
WRAPPERS = {
    "gemma3": dict(vision_config=_TOWER | dict(image_size=8, patch_size=4), mm_tokens_per_image=4),
    "qwen3_5": dict(vision_config=_QWEN_TOWER),
    "qwen3_5_moe": dict(vision_config=_QWEN_TOWER),
    "gemma4": dict(vision_config=_TOWER | dict(num_key_value_heads=2, position_embedding_size=4)),
    "gemma4_unified": dict(vision_config=dict(mm_embed_dim=8, output_proj_dims=8, patch_size=2)),
}
# Turns Gemma 4 into the like of 26B-A4B.
GEMMA4_EXPERTS = (
    dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    | dict(hidden_size_per_layer_input=0, num_kv_shared_layers=0)
    | dict(attention_k_eq_v=True, num_global_key_value_heads=1)
    | dict(enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=13)
)


def write_checkpoint(folder, family="llama", *, seed=0, dtype="float32", shard="1GB", **settings):
    """Saves a model whose every weight, bias and norm is random, and returns `folder`."""
    import torch
    import transformers

    if family in MULTIMODAL:
        text = SETTINGS[MULTIMODAL[family]] | settings
        config = transformers.AutoConfig.for_model(family, text_config=text, **WRAPPERS[family])
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(family, **SETTINGS[family] | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    if family in ("qwen3_5", "qwen3_5_moe"):
        model.mtp = _prediction_head(model.model.language_model)
    generator = torch.Generator().manual_seed(seed)
    scalars = [each for each in model.named_buffers() if each[0].endswith("layer_scalar")]
    with torch.no_grad():
        for name, weight in (*model.named_parameters(), *scalars):
            if name.endswith("linear_attn.A_log"):
                # transformers draws rates without our seed, and most forget within a token.
                weight.copy_(torch.linspace(-5, 0, len(weight)))
            noise = 0.2 * torch.randn(weight.shape, generator=generator)
            weight.copy_(weight + noise if weight.ndim == 1 else noise)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return folder


def write_mxfp4(folder, dequantized):
    """Saves a gpt-oss as it is published, and a copy with the values that transformers decodes."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    shutil.copytree(write_checkpoint(folder, "gpt_oss"), dequantized)
    tensors, decoded = load_file(folder / "model.safetensors"), {}
    rng = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
        scales = rng.integers(120, 125, blocks.shape[:-1], np.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
        decoded[name] = values.float().numpy()
    edit_tensors(folder, lambda _: tensors)
    edit_tensors(dequantized, lambda others: others | decoded)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, dequantized


def _prediction_head(text_model):
    """The `mtp.*` tensors of a published Qwen3.5, for which transformers has no module."""
    import torch

    width = text_model.config.hidden_size
    layer = next(layer for layer in text_model.layers if hasattr(layer, "self_attn"))
    norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    modules = {name: copy.deepcopy(text_model.norm) for name in norms}
    modules["fc"] = torch.nn.Linear(2 * width, width, bias=False)
    return torch.nn.ModuleDict(modules | {"layers": torch.nn.ModuleList([copy.deepcopy(layer)])})


def reference_model(name_or_folder):
    import torch
    import transformers

    # Only eager attention applies Gemma 2's soft cap, and only eager experts take odd sizes.
    eager = dict(attn_implementation="eager", experts_implementation="eager")
    return transformers.AutoModelForCausalLM.from_pretrained(
        name_or_folder, dtype=torch.float32, **eager
    ).eval()


def reference_logits(name_or_folder, tokens):
    """transformers' float32 logits for `tokens[B, T]`."""
    import torch

    with torch.no_grad():
        return reference_model(name_or_folder)(torch.tensor(np.array(tokens))).logits.numpy()


def edit_json(path, *, drop=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop} | changes))


def edit_tensors(folder, change):
    """Replaces the tensors of a single-file checkpoint with `change(tensors)`."""
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, metadata={"format": "pt"})


def write_tokenizer(folder, **settings):
    """A Llama-style tokenizer of 100 tokens: it adds a BOS, and decoding drops a leading space.

    `settings` go into tokenizer_config.json.
    """
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, "▁", "\n", *map(chr, range(33, 127)), "▁a"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>")
    )
    backend.add_special_tokens(special)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    backend.save(str(folder / "tokenizer.json"))
    named = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    config = named | {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
