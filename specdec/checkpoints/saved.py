"""The folders that training leaves: their version, and heads as safetensors."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specdec.checkpoints.blueprint import Recipe, check_tensors
from specdec.checkpoints.export import declared_layout, describe, write_tensors
from specdec.checkpoints.families import read_blueprint
from specdec.checkpoints.tensors import SINGLE, list_tensors
from specdec.errors import SpecdecError
from specdec.io.files import damaged, read_json
from specdec.models import Transformer
from specdec.models.heads import Heads, Signature
from specdec.models.precision import Precision
from specdec.storage.atomic import write_json

MANIFEST = "specdec.json"
SAVED_VERSION = 1
_HEADS = "heads.json"


def read_manifest(folder: Path) -> dict[str, Any]:
    """The record of a training run, or an empty one if the folder holds none."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    manifest = read_json(path)
    if type(version := manifest.get("version")) is not int:
        raise damaged(path, "it has no version")
    if version != SAVED_VERSION:
        raise SpecdecError(
            f"{folder} was saved in format {version}, and this specdec reads format "
            f"{SAVED_VERSION}. Upgrade specdec."
        )
    return manifest


def write_manifest(folder: Path, **entries: Any) -> None:
    write_json(folder / MANIFEST, {"version": SAVED_VERSION, **entries})


def holds_heads(name: str) -> bool:
    """Whether `name` is a folder of heads. Refuses a run that is unfinished or too new."""
    folder = Path(os.path.expanduser(name))
    manifest = read_manifest(folder) if os.path.isdir(folder) else {}
    if manifest and not manifest.get("finished"):
        raise SpecdecError(
            f"The training run in {name} has not finished. Start it again to resume it, or add "
            "--export=FOLDER to `specdec train` to get its last checkpoint."
        )
    return bool(manifest) and (folder / _HEADS).exists()


def save_heads(heads: Heads, target: Transformer, folder: Path) -> None:
    declared = heads.declare()
    arrays = jax.tree.map(declared_layout, declared, heads.params)
    tensors = {_name(path): array for path, array in jax.tree.leaves_with_path(arrays)}
    write_tensors(folder / SINGLE, tensors)
    shared = {field.name for field in dataclasses.fields(Heads)}
    entries = {
        "kind": heads.kind,
        "class": f"{type(heads).__module__}.{type(heads).__qualname__}",
        "settings": {name: value for name, value in vars(heads).items() if name not in shared},
        "trained_for": vars(heads.trained_for),
        "target_config": describe(target),
    }
    write_json(folder / _HEADS, entries)


def load_heads(name: str, precision: Precision) -> Heads:
    folder = Path(os.path.expanduser(name))
    entries, kinds = read_json(folder / _HEADS), _kinds(Heads)  # type: ignore[type-abstract]
    if isinstance(kind := entries.get("kind"), str) and kind not in kinds:
        which = f"{entries['class']!s:.200}" if "class" in entries else "their subclass of Heads"
        raise SpecdecError(
            f"{name} holds heads of the kind {kind!r:.60}, whose class has not been imported. "
            f"Import the module that defines {which}, and load them again. The kinds known now "
            f"are {', '.join(kinds)}."
        )
    try:
        signature = entries["trained_for"]
        empty = kinds[entries["kind"]](
            {},
            read_blueprint(entries["target_config"]).config,  # type: ignore[attr-defined]
            Signature(str(signature["name"]), tuple(map(float, signature["sample"]))),
            **{k: tuple(v) if isinstance(v, list) else v for k, v in entries["settings"].items()},
        )
        recipes = jax.tree.map_with_path(
            lambda path, parameter: Recipe(parameter, {_name(path): parameter.shape}, np.asarray),
            empty.declare(),
        )
    except (SpecdecError, TypeError) as error:
        raise SpecdecError(
            f"The {_HEADS} of {name} does not fit this version of specdec or of the heads' class: "
            f"{str(error).rstrip('.'):.300}. Load them with the version that saved them."
        ) from error
    except (AttributeError, KeyError, ValueError) as error:
        raise damaged(folder / _HEADS, f"it does not describe heads ({error!r})") from error
    tensors = list_tensors(folder)
    check_tensors(jax.tree.leaves(recipes), tensors)
    params = jax.tree.map(lambda r: precision.store(r.parameter, r.make(tensors)), recipes)
    return dataclasses.replace(empty, params=params)


def _kinds(base: type[Heads]) -> dict[str, type[Heads]]:
    """Every subclass that has been imported, so that new heads need no registry."""
    found = {base.kind: base} if hasattr(base, "kind") else {}
    for subclass in base.__subclasses__():
        found = _kinds(subclass) | found
    return found


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
