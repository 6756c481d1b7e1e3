"""Loads a checkpoint from the hub or a folder."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

import jax

from specdec.contracts import ModelInfo
from specdec.errors import SpecdecError
from specdec.io import memory
from specdec.io.blueprint import Blueprint, Recipe, Tensors, check_tensors
from specdec.io.families import read_blueprint
from specdec.io.files import damaged, read_json
from specdec.io.hub import CONFIG, find_checkpoint
from specdec.io.tensors import list_tensors
from specdec.io.tokenizer import Tokenizer
from specdec.models import Transformer
from specdec.models.precision import Precision

_READERS = 2  # One tensor is read while another is packed.


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    quantize: str | None = None,
    revision: str | None = None,
    native: bool | None = None,
) -> Transformer:
    """Loads a model, with its tokenizer and EOS ids in `.info`.

    Args:
        name_or_folder: A hub name, or a folder with config.json and safetensors weights.
        dtype: "float32" or "bfloat16". By default, the checkpoint's precision with the native
            kernels, float32 on a CPU without them, and bfloat16 on an accelerator.
        quantize: "int8" or "int4" weights. With "int4", the embedding and the head are int8.
        revision: A branch, tag or commit on the hub.
        native: False gives plain XLA weights, which can be differentiated. By default, the CPU
            kernels are used where they can run.
    """
    name = os.fspath(name_or_folder) if isinstance(name_or_folder, os.PathLike) else name_or_folder
    if not isinstance(name, str) or not name:
        raise SpecdecError(f"The model must be a hub name or a folder, not {name!r:.60}.")
    precision = Precision.choose(dtype, quantize, native)
    describe = functools.partial(_describe, name, precision)
    folder = find_checkpoint(name, revision, vet=describe)

    blueprint, tensors = describe(folder).adapt(list_tensors(folder))
    recipes, structure = jax.tree.flatten(blueprint.recipes())
    try:
        check_tensors(recipes, tensors)
    except SpecdecError as error:
        raise SpecdecError(f"Cannot load {name}. {error}") from None
    _check_memory(name, blueprint, precision, tensors)
    info = ModelInfo(name, Tokenizer.from_folder(folder), _eos_ids(folder, blueprint.vocab_size))

    params = jax.tree.unflatten(structure, _convert(recipes, tensors, precision))
    return cast(Transformer, blueprint.build(params, precision, info))


def _convert(recipes: list[Recipe], tensors: Tensors, precision: Precision) -> list[Any]:
    def convert(i: int) -> Any:
        return precision.store(recipes[i].parameter, recipes[i].make(tensors))

    # Largest first, so that their temporary copies come and go while memory is still empty.
    order = sorted(range(len(recipes)), key=lambda i: -recipes[i].parameter.size)
    with ThreadPoolExecutor(_READERS) as pool:
        arrays = dict(zip(order, pool.map(convert, order), strict=True))
    return [arrays[i] for i in range(len(recipes))]


def _describe(name: str, precision: Precision, folder: Path) -> Blueprint:
    """Reads config.json, and refuses all that can be refused without the weights."""
    config = read_json(folder / CONFIG)
    try:
        blueprint = read_blueprint(config)
    except SpecdecError as error:
        raise SpecdecError(f"Cannot use the {CONFIG} of {name}. {error}") from None
    _check_memory(name, blueprint, precision, None)
    return blueprint


def _check_memory(
    name: str, blueprint: Blueprint, precision: Precision, tensors: Tensors | None
) -> None:
    """Without `tensors`, assumes the smallest type that they could have."""
    needed = sum(
        precision.nbytes(recipe.parameter, recipe.dtype(tensors) if tensors else "bfloat16")
        for recipe in jax.tree.leaves(blueprint.recipes())
    )
    available = memory.available_bytes()
    if available is not None and needed > available:
        smaller = {None: "quantize='int8' or 'int4', ", "int8": "quantize='int4', "}
        raise SpecdecError(
            f"The weights of {name} need at least {needed / 1e9:,.2f} GB of memory, and "
            f"{available / 1e9:,.2f} GB is available. Use {smaller.get(precision.quantize, '')}"
            "a smaller model or more memory."
        )


def _eos_ids(folder: Path, vocab_size: int) -> tuple[int, ...]:
    """The ids that end an answer, less those that the model cannot produce."""
    for path in (folder / "generation_config.json", folder / CONFIG):
        entry = read_json(path).get("eos_token_id")
        if entry is not None:
            ids = entry if isinstance(entry, list) else [entry]
            if any(type(token) is not int for token in ids):
                raise damaged(path, f"eos_token_id must be an id or a list of ids, not {entry!r}")
            return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)
    return ()
