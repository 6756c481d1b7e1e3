"""Presents a GGUF file to the loader as a blueprint, its tensors, and what it says about text."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from specdec.checkpoints.blueprint import Blueprint, Tensors, explained
from specdec.checkpoints.families import GGUF_FAMILIES, read_blueprint
from specdec.checkpoints.families.fields import Fields
from specdec.checkpoints.families.gguf_names import GgufNames
from specdec.checkpoints.gguf.blocks import stored_tensor
from specdec.checkpoints.gguf.header import Entry, Header, read_headers
from specdec.checkpoints.gguf.vocabulary import read_tokenizer
from specdec.checkpoints.model_info import make_info
from specdec.checkpoints.tensors import StoredTensor
from specdec.contracts import ModelInfo
from specdec.errors import SpecdecError

_EMBEDDING = "token_embd.weight"
# Divisors of the rotary frequencies: Llama 3's, and the two sets of LongRoPE.
_DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


def read_model(name: str, paths: list[Path]) -> tuple[Blueprint, Tensors, ModelInfo]:
    """Reads only the headers, and refuses all that can be refused without the weights."""
    header = read_headers(paths)
    with explained(f"Cannot use the GGUF model {name}."):
        family, config = _config(header)
        blueprint: Any = read_blueprint(config)
        # The converter has added Gemma's 1 to the norms.
        own: Any = {"prefix": "", "modules": family.modules, "aliases": {}, "norm_offset": 0.0}
        naming = dataclasses.replace(blueprint.naming, **own)
        tensors = _tensors(header, config["head_dim"] if family.pairs_neighbours else None)
        tokenizer, ends = read_tokenizer(header.metadata)
    given = {ours: header.metadata.get(f"general.sampling.{x}") for x, ours in _SAMPLING.items()}
    sampling = {key: _shortest(value) for key, value in given.items()}
    info = make_info(name, None, tokenizer, ends, sampling, blueprint.vocab_size, config)
    return dataclasses.replace(blueprint, naming=naming), tensors, info


def _config(header: Header) -> tuple[GgufNames, dict[str, Any]]:
    """The family, and the config.json that the file was converted from."""
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise SpecdecError(f"Its type is {kind!r:.40}. Use the file of a whole language model.")
    architecture = header.metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in GGUF_FAMILIES:
        raise SpecdecError(
            f"The architecture {architecture!r:.60} is not supported in GGUF, only "
            f"{', '.join(GGUF_FAMILIES)}. More are supported as safetensors."
        )
    prefix, metadata = f"{architecture}.", header.metadata.items()
    own = {k.removeprefix(prefix): _shortest(x) for k, x in metadata if k.startswith(prefix)}
    fields, families = Fields(own, prefix), GGUF_FAMILIES[architecture]
    family = families[-1 if fields.get("expert_count") else 0]
    if _EMBEDDING not in header.entries:
        raise SpecdecError(f"It lacks {_EMBEDDING!r}. Use the file of a whole language model.")
    if own.get("attention.causal") is False or own.get("pooling_type"):
        raise SpecdecError("It is not a causal language model. Use one that generates text.")
    width, heads = fields.size("embedding_length"), fields.size("attention.head_count")
    head_dim = fields.size("attention.key_length", width // heads)
    fields.ignore("attention.value_length", "attention.causal")  # The tensors' shapes tell.
    config = {
        "model_type": family.model_type,
        "vocab_size": header.entries[_EMBEDDING].shape[0],
        "hidden_size": width,
        "num_hidden_layers": fields.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": fields.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "intermediate_size": fields.size("feed_forward_length"),
        "max_position_embeddings": fields.size("context_length"),
        "rms_norm_eps": fields.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": fields.number("rope.freq_base", 1e4),
        "rope_scaling": _rope_scaling(fields, header),
        "tie_word_embeddings": "output.weight" not in header.entries,
    }
    if (rotated := fields.size("rope.dimension_count", head_dim)) != head_dim:
        # Half a feature more, since the product is rounded down.
        config["partial_rotary_factor"] = (rotated + 0.5) / head_dim
    config |= family.settings(fields)
    fields.refuse_unread()
    return family, config


def _rope_scaling(fields: Fields, header: Header) -> dict[str, Any] | None:
    context, entries = fields.size("context_length"), header.entries
    original = fields.size("rope.scaling.original_context_length", context)
    fields.ignore("rope.scaling.finetuned")
    both, short, long = (
        stored_tensor(x, entries[x]).read().tolist() if x in entries else None for x in _DIVISORS
    )
    kinds = {kind: kind for kind in ("none", "linear", "yarn", "longrope")}
    factor = fields.get("rope.scaling.factor") or fields.get("rope.scale_linear")
    kind = fields.choice("rope.scaling.type", kinds, "linear" if factor else "none")
    if both or short or long:
        if kind not in ("none", "longrope"):
            raise fields.unsupported("rope.scaling.type", "none beside a tensor of rope factors")
        return {
            "rope_type": "longrope",
            "short_factor": both or short,
            "long_factor": both or long,
            "attention_factor": fields.number("rope.scaling.attn_factor", 1),
            "original_max_position_embeddings": context if both else original,
        }
    if kind == "none":
        return None
    scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    if kind == "yarn":
        names = ("beta_fast", "beta_slow", "truncate")
        return scaling | {name: fields.get(f"rope.scaling.yarn_{name}") for name in names}
    return scaling


def _tensors(header: Header, head_dim: int | None) -> dict[str, StoredTensor]:
    """With `head_dim`, queries and keys get back the order in which halves of a head are paired."""
    tensors = {}
    for name, entry in header.entries.items():
        if name.endswith("_exps.weight") and len(entry.shape) == 3:
            for index in range(entry.shape[0]):
                tensors[f"{name[:-7]}.{index}.weight"] = stored_tensor(name, _expert(entry, index))
        elif head_dim and re.search(r"\.attn_[qk]\.", name) and entry.shape[0] % head_dim == 0:
            rows = np.arange(entry.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2)
            tensors[name] = stored_tensor(name, entry, rows.ravel())
        elif name not in _DIVISORS:
            tensors[name] = stored_tensor(name, entry)
    return tensors


def _expert(stack: Entry, index: int) -> Entry:
    first = stack._replace(shape=stack.shape[1:])
    return first._replace(offset=first.offset + index * first.nbytes)


def _shortest(value: Any) -> Any:
    """A float32 as the decimal that it was written from, such as 1e-05."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
