"""Models from arrays in memory, through the same family files as a checkpoint's tensors."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from specdec import ops
from specdec.checkpoints import on_device
from specdec.checkpoints.blueprint import Blueprint, Recipe, Tensors, check_tensors, explained
from specdec.checkpoints.export import to_host
from specdec.checkpoints.families import read_blueprint
from specdec.checkpoints.families.multimodal import text_config, text_names
from specdec.checkpoints.families.naming import TransformerBlueprint
from specdec.checkpoints.hub import CONFIG, find_checkpoint
from specdec.checkpoints.loading import assemble, check_fit, check_mesh, read_weights
from specdec.checkpoints.model_info import info_of_config, read_info
from specdec.checkpoints.tensors import FLOAT_TYPES, ComputedTensor, StoredTensor
from specdec.errors import SpecdecError, check_type
from specdec.io.files import read_json
from specdec.models.placement import Placement
from specdec.models.precision import DTYPES, QUANTIZATIONS, Precision
from specdec.models.sharding import MODEL, mesh_of
from specdec.models.transformer import Transformer

Arrays = Mapping[str, Any]


def from_arrays(
    name_or_config: str | os.PathLike[str] | Mapping[str, Any] | Any,
    arrays: Arrays,
    *,
    dtype: Any = None,
    quantize: str | None = None,
    revision: str | None = None,
    native: bool | None = None,
    mesh: Mesh | str | None = None,
    replicate: bool = False,
    kv_cache: str | None = None,
) -> Transformer:
    """The model that `specdec.load` would make of these weights. It keeps copies of them.

    The settings from `dtype` on are those of `load`.

    Args:
        name_or_config: A hub name or a folder, for its config and tokenizer. Its weights are
            neither downloaded nor read. Or the content of a config.json, as a dict or a config of
            transformers, which gives a model without a tokenizer.
        arrays: JAX or NumPy arrays of floats, with the names and shapes that a checkpoint of
            transformers has. They may lie on any devices.
    """
    placement = Placement.choose(dtype, quantize, native, mesh, replicate, False)
    placement.precision.cache_type(kv_cache)  # A bad one is refused before any download.
    folder = None
    if isinstance(name_or_config, str | os.PathLike):
        name = os.fspath(name_or_config)
        folder = find_checkpoint(name, revision, lambda _: None, select=None)
        config = read_json(folder / CONFIG)
    else:
        given = name_or_config.to_dict() if hasattr(name_or_config, "to_dict") else name_or_config
        check_type("name_or_config", given, Mapping, "a hub name, a folder or a config")
        if revision is not None:
            raise SpecdecError("A config has no revisions. Leave revision out.")
        config = copy.deepcopy(dict(given))
        name = str(config.get("_name_or_path") or config.get("model_type"))
    blueprint = _blueprint(config)
    check_mesh(name, blueprint, mesh)
    blueprint, tensors, on_devices = _adapted(blueprint, arrays, placement)
    check_fit(name, blueprint, placement, tensors)
    info = (
        info_of_config(name, config, blueprint.vocab_size)
        if folder is None
        else read_info(name, folder, blueprint.vocab_size)
    )
    recipes, structure = jax.tree.flatten(blueprint.recipes())
    params = jax.tree.unflatten(
        structure, _stored(recipes, tensors, [placement] * len(recipes), on_devices)
    )
    return assemble(blueprint, params, placement, info, placement.precision.cache_type(kv_cache))


def with_arrays(model: Transformer, arrays: Arrays) -> Transformer:
    """See `Transformer.with_arrays`."""
    if model.info.config is None:
        raise SpecdecError(
            f"{model.info.name} has no config.json, which would name its tensors. Make it with "
            "specdec.load or specdec.models.from_arrays."
        )
    blueprint: Any = dataclasses.replace(_blueprint(model.info.config), config=model.config)  # type: ignore[type-var]
    outline: Any = jax.tree.structure(blueprint.recipes())
    olds = outline.flatten_up_to(model.params)
    placement = _placement_of(model, olds)
    blueprint, tensors, on_devices = _adapted(blueprint, arrays, placement)
    if blueprint.config != model.config:
        raise SpecdecError(
            f"{model.info.name} uses its embedding as its output head, and the array "
            f"'{blueprint.naming.modules['head']}.weight' differs from that. Leave it out, or make "
            "a new model with from_arrays."
        )
    recipes, structure = jax.tree.flatten(blueprint.recipes())
    news = _stored(recipes, tensors, [_like(old, placement) for old in olds], on_devices)
    return dataclasses.replace(
        model, params=jax.tree.unflatten(structure, jax.tree.map(_beside, news, olds))
    )


@dataclasses.dataclass(frozen=True)
class _ArrayTensor(StoredTensor):
    array: Any

    def read(self) -> np.ndarray:
        return self.array

    def view(self) -> np.ndarray:
        return self.array

    def at(self, index: int) -> StoredTensor:
        return dataclasses.replace(self, shape=self.shape[1:], array=self.array[index])


def _blueprint(config: Mapping[str, Any]) -> Blueprint:
    """The arrays are floats, however the checkpoint was published."""
    text = {k: x for k, x in text_config(dict(config)).items() if k != "quantization_config"}
    with explained("Cannot use the config."):
        return read_blueprint(text)


def _adapted(
    blueprint: Blueprint, arrays: Arrays, placement: Placement
) -> tuple[Blueprint, Tensors, bool]:
    """Checks the arrays. Also says whether they are to be converted on the devices."""
    check_type("arrays", arrays, Mapping, "a dict from the names of tensors to arrays")
    for name in arrays:
        check_type("The name of an array", name, str, "a string")
    is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays.values())
    if is_traced and placement.precision.native:
        raise SpecdecError(
            "The CPU kernels' weights cannot be made under jit or grad. Use a model with "
            "native=False there."
        )
    on_devices = is_traced or (
        _has_accelerator()
        and isinstance(blueprint, TransformerBlueprint)
        and any(isinstance(x, jax.Array) for x in arrays.values())
    )
    names = text_names(arrays)
    tensors: Tensors = {new: _tensor(name, arrays[name], on_devices) for name, new in names.items()}
    try:
        blueprint, tensors = blueprint.adapt(tensors)
        for name, tensor in tensors.items():  # Only now, since saved masks have been left out.
            if tensor.dtype not in FLOAT_TYPES.values():
                raise SpecdecError(f"{name!r:.100} must be an array of floats, not {tensor.dtype}.")
        check_tensors(jax.tree.leaves(blueprint.recipes()), tensors)
    except jax.errors.ConcretizationTypeError:
        raise SpecdecError("Under jit or grad, pass a tied embedding under one name.") from None
    except SpecdecError as error:
        raise SpecdecError(f"Cannot use the arrays as a checkpoint. {error}") from None
    return blueprint, tensors, on_devices


def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _tensor(name: str, given: Any, on_devices: bool) -> StoredTensor:
    if isinstance(given, ComputedTensor):
        return given
    is_jax = isinstance(given, jax.Array)
    if is_jax and not isinstance(given, jax.core.Tracer) and given.is_deleted():
        raise SpecdecError(
            f"The array {name!r:.100} has been deleted, as by a training step that it was donated "
            "to. Pass the arrays that the step has returned."
        )
    try:
        array = given if is_jax and on_devices else to_host(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecdecError(f"{name!r:.100} is no JAX or NumPy array: {error}") from None
    if array.dtype == object:
        raise SpecdecError(f"{name!r:.100} must be an array of floats, not {type(given).__name__}.")
    return _ArrayTensor(Path(), 0, array.dtype.name, array.shape, array)


def _placement_of(model: Transformer, weights: list[Any]) -> Placement:
    """The settings that give weights like these."""
    formats = {x.format for x in weights if isinstance(x, ops.Packed | ops.Quantized)}
    if any(x == "mxfp4" or isinstance(x, ops.GridFormat) for x in formats):
        raise SpecdecError(
            f"{model.info.name} was published quantized, in a format that specdec only reads. Load "
            "it with dtype='float32', or make a model with from_arrays."
        )
    # Beside the format that was asked for, some matrices have finer ones.
    asked = min(formats & {*QUANTIZATIONS}, key=lambda x: ops.traits(x).bits, default=None)
    precision = Precision(model.native, model.loaded_dtype, asked)  # type: ignore[arg-type]
    mesh: Any = mesh_of(weights)
    spaces = {jax.typeof(leaf).memory_space for leaf in jax.tree.leaves(weights)}
    shards = mesh.shape[MODEL] if model.is_split else 1
    return Placement(precision, mesh, shards, on_host=jax.memory.Space.Host in spaces)


def _like(weight: Any, placement: Placement) -> Placement:
    """On the CPU kernels, each matrix of floats is as precise as its first values were."""
    if not (isinstance(weight, ops.Packed) and weight.format in DTYPES):
        return placement
    precision = dataclasses.replace(placement.precision, dtype=str(weight.format))
    return dataclasses.replace(placement, precision=precision)


def _beside(new: jax.Array, old: Any) -> jax.Array:
    """The caller may have moved the model since it was made."""
    is_real = not any(isinstance(x, jax.core.Tracer) for x in (new, old))
    return (
        jax.device_put(new, old.sharding) if is_real and getattr(old, "committed", False) else new
    )


def _stored(
    recipes: list[Recipe], tensors: Tensors, placements: list[Placement], on_devices: bool
) -> list[Any]:
    if not on_devices:
        return read_weights(recipes, tensors, placements)
    pairs = zip(recipes, placements, strict=True)
    return [on_device.store(recipe, tensors, placement) for recipe, placement in pairs]
