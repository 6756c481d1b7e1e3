"""Converts a Llama checkpoint to GGUF, so that llama.cpp runs the very same weights."""

import ctypes
import hashlib
import json
import os
import subprocess
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from specdec.storage.store import cache_folder

_FORMAT = 2
_FLOATS = ("F32", "F16", "BF16")


def _checkpoint_file(name: str, file: str) -> Path:
    """`name` is a folder or a hub name."""
    return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))


def converted(name: str, kind: str, programs: Path | None = None) -> Path:
    """The cached file of a checkpoint, in a GGUF type such as F16, Q8_0 or Q4_K_M.

    The llama-quantize in `programs`, or else llama-cpp-python, makes the integer types, without an
    importance matrix. It gives some matrices more bits than `kind` says, such as the output matrix
    in Q4_0. A name that is a GGUF file already is returned, with `kind` in place of any `{}`.
    """
    if name.endswith(".gguf"):
        return Path(name.replace("{}", kind))
    weights = _checkpoint_file(name, "model.safetensors")
    path = cache_folder("gguf") / f"{_identity(name, weights)}-v{_FORMAT}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        if kind in _FLOATS:
            _write(unfinished, name, gguf.GGMLQuantizationType[kind])
        elif programs:
            command = [programs / "llama-quantize", converted(name, "F16"), unfinished, kind]
            subprocess.run(command, check=True, capture_output=True)
        else:
            _quantize(converted(name, "F16"), unfinished, kind)
        unfinished.rename(path)
    return path


def _quantize(source: Path, path: Path, kind: str) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {kind}.")


def _identity(name: str, weights: Path) -> str:
    """A hub model is known by its commit, and a folder by its weights and its config."""
    if not Path(name).is_dir():
        return f"{name.replace('/', '--')}-{weights.parent.name[:8]}"
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(weights.with_name("config.json").read_bytes())
    return digest.hexdigest()[:16]


def _write(path: Path, name: str, kind: gguf.GGMLQuantizationType) -> None:
    config = json.loads(_checkpoint_file(name, "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError("Only Llama checkpoints without rope scaling can be converted.")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    _add_tokenizer(writer, name, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    with safe_open(_checkpoint_file(name, "model.safetensors"), "numpy") as tensors:
        for key in tensors.keys():  # noqa: SIM118  It is no mapping.
            values = tensors.get_tensor(key).astype(np.float32)
            if key.endswith(("q_proj.weight", "k_proj.weight")):
                values = _pair_halves(values, config["hidden_size"] // heads)
            stored = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
            renamed = names.get_name(key, try_suffixes=(".weight",))
            writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, name: str, config: dict) -> None:
    """Only llama.cpp's commands need one. It splits words as SmolLM2's does."""
    tokenizer = json.loads(_checkpoint_file(name, "tokenizer.json").read_bytes())
    if not (merges := tokenizer["model"].get("merges")):
        writer.add_tokenizer_model("none")
        return
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()} | added
    ids = range(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in ids])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if index in added else gguf.TokenType.NORMAL for index in ids]
    )
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_add_bos_token(False)
    if isinstance(config.get("eos_token_id"), int):
        writer.add_eos_token_id(config["eos_token_id"])
    settings = json.loads(_checkpoint_file(name, "tokenizer_config.json").read_bytes())
    writer.add_chat_template(settings.get("chat_template"))


def _pair_halves(matrix: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp rotates neighbouring outputs, where transformers pairs a head's two halves."""
    halves = matrix.reshape(-1, 2, head_size // 2, matrix.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(matrix.shape)
