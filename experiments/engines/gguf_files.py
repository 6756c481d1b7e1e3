"""Converts a Llama checkpoint to GGUF, so that llama.cpp runs the very same weights."""

import hashlib
import json
import os
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
from safetensors import safe_open

from engines.files import checkpoint_file

_FORMAT = 1


def converted(name: str, kind: str) -> Path:
    """The cached file of a checkpoint with F16, BF16, Q8_0 or Q4_0 matrices."""
    weights = checkpoint_file(name, "model.safetensors")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    stem = f"{_identity(name, weights)}-v{_FORMAT}"
    path = home / "specdec" / "gguf" / f"{stem}-{kind}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}.part")
        config = json.loads(checkpoint_file(name, "config.json").read_text())
        _write(unfinished, config, weights, gguf.GGMLQuantizationType[kind])
        unfinished.rename(path)
    return path


def _identity(name: str, weights: Path) -> str:
    """A hub model is known by its commit, and a folder by its weights and its config."""
    if not Path(name).is_dir():
        return f"{name.replace('/', '--')}-{weights.parent.name[:8]}"
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(weights.with_name("config.json").read_bytes())
    return digest.hexdigest()[:16]


def _write(path: Path, config: dict, weights: Path, kind: gguf.GGMLQuantizationType) -> None:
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
    writer.add_tokenizer_model("none")  # Every engine is given the same ids.

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    with safe_open(weights, "numpy") as tensors:
        for name in tensors.keys():  # noqa: SIM118  It is no mapping.
            values = tensors.get_tensor(name).astype(np.float32)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = _pair_halves(values, config["hidden_size"] // heads)
            stored = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
            renamed = names.get_name(name, try_suffixes=(".weight",))
            writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_halves(matrix: np.ndarray, head_size: int) -> np.ndarray:
    """llama.cpp rotates neighbouring outputs, where transformers pairs a head's two halves."""
    halves = matrix.reshape(-1, 2, head_size // 2, matrix.shape[1])
    return halves.transpose(0, 2, 1, 3).reshape(matrix.shape)
