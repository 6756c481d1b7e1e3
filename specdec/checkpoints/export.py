"""Writes a transformer as a checkpoint that both `specdec.load` and transformers read."""

import math
import shutil
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from safetensors import SafetensorError
from safetensors.numpy import save_file

from specdec.checkpoints.blueprint import Recipe, StackRecipe
from specdec.checkpoints.families import read_blueprint
from specdec.checkpoints.families.multimodal import text_config
from specdec.checkpoints.families.naming import TransformerBlueprint
from specdec.checkpoints.hub import CONFIG, GENERATION_CONFIG
from specdec.checkpoints.tensors import SINGLE
from specdec.errors import SpecdecError
from specdec.io.files import read_json
from specdec.models import Transformer, TransformerConfig
from specdec.models.parameters import Parameter
from specdec.storage.atomic import write_json
from specdec.text.tokenizer import NAMED_TEMPLATES

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """Like any other file: with the user's permissions, and with `OSError` for a full disk."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def llama_sizes(config: TransformerConfig) -> dict[str, Any]:
    """The numbers of `config`, by the names that a Llama's config.json has for them."""
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.mlp_width,
        "max_position_embeddings": config.max_context,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope.theta if config.rope else None,
    }


def describe(model: Transformer) -> dict[str, Any]:
    """The model's config.json: that of its checkpoint's text model, or else a Llama's."""
    config = model.config
    if model.info.config is not None:
        entries = text_config(dict(model.info.config))
        entries.pop("torch_dtype", None)
        entries.pop("quantization_config", None)
        if model.info.folder is None:  # There will be no generation_config.json.
            entries["eos_token_id"] = list(model.info.eos_ids) or None
    else:
        entries = {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            **llama_sizes(config),
            "bos_token_id": None,
            "eos_token_id": list(model.info.eos_ids) or None,
        }
    entries |= {"tie_word_embeddings": config.tied_head, "dtype": "float32"}
    entries["vocab_size"] = config.vocab_size  # An adapter may have added tokens.
    if _blueprint(entries).config != config:
        raise SpecdecError(
            f"{model.info.name} cannot be saved: it is neither a plain Llama nor shaped like the "
            "checkpoint that it came from. Start from a checkpoint of the architecture you want."
        )
    return entries


def export(model: Transformer, folder: Path) -> None:
    """Writes float32 safetensors, the config and the tokenizer. Needs plain XLA weights."""
    entries = describe(model)
    blueprint, tensors = _blueprint(entries), {}
    head = blueprint.naming.modules["head"]
    pairs = zip(jax.tree.leaves(blueprint.recipes()), jax.tree.leaves(model.params), strict=True)
    for recipe, array in pairs:
        for name, values in take_apart(recipe, declared_layout(recipe.parameter, array)).items():
            tensors[name if name.startswith(head) else blueprint.naming.prefix + name] = values
    write_tensors(folder / SINGLE, tensors)

    tokenizer = model.info.tokenizer
    if model.info.folder is not None:
        # With an adapter, the tokenizer may come from another folder than the config.
        origin = getattr(tokenizer, "folder", None) or Path(model.info.folder)
        for name in _TOKENIZER_FILES:
            if (source := origin / name).exists():
                shutil.copyfile(source, folder / name)
        for source in (origin / NAMED_TEMPLATES).glob("*.jinja"):
            (folder / NAMED_TEMPLATES).mkdir(exist_ok=True)
            shutil.copyfile(source, folder / NAMED_TEMPLATES / source.name)
        # transformers stops only at the ids in this file, so it gets the end of a turn too.
        settings = read_json(Path(model.info.folder) / GENERATION_CONFIG)
        ends = {"eos_token_id": list(model.info.eos_ids)} if model.info.eos_ids else {}
        write_json(folder / GENERATION_CONFIG, settings | ends)
    elif tokenizer is not None:
        tokenizer.save(folder)
    write_json(folder / CONFIG, entries)


def to_host(array: Any) -> np.ndarray:
    """The whole array. With several processes, all must call this."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def declared_layout(parameter: Parameter, array: Any) -> np.ndarray:
    """An XLA weight in the shape that its `Parameter` states."""
    values = np.asarray(array, np.float32)
    return np.ascontiguousarray(values if parameter.kind == "plain" else values.swapaxes(-1, -2))


def _blueprint(entries: dict[str, Any]) -> TransformerBlueprint:
    return cast(TransformerBlueprint, read_blueprint(entries))


def take_apart(recipe: Recipe, values: np.ndarray) -> dict[str, np.ndarray]:
    """Undoes a recipe. It only moves entries and adds a constant, so it can be run on indices."""
    if isinstance(recipe, StackRecipe):
        experts = [take_apart(recipe.expert(i), matrix) for i, matrix in enumerate(values)]
        if recipe.is_stacked:
            return {name: np.stack([each[name] for each in experts]) for name in recipe.sources}
        return {name: tensor for each in experts for name, tensor in each.items()}
    shapes = list(recipe.sources.values())
    ends = np.cumsum([math.prod(shape) for shape in shapes])

    def split(flat: np.ndarray) -> list[np.ndarray]:
        parts = zip(np.split(flat, ends[:-1]), shapes, strict=True)
        return [part.reshape(shape) for part, shape in parts]

    offset = recipe.combine(*split(np.zeros(values.size, np.int8))).flat[0]
    origins = recipe.combine(*split(np.arange(values.size))) - offset
    flat = np.empty(values.size, np.float32)
    flat[origins.astype(np.int64, copy=False).ravel()] = values.ravel() - offset
    return dict(zip(recipe.sources, split(flat), strict=True))
