"""Loads a head or a draft model, on the devices and in the form that suit its target."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from specdec import ops
from specdec.checkpoints.blueprint import Tensors, check_tensors, explained
from specdec.checkpoints.heads import NotAModelError, mtp, read_head
from specdec.checkpoints.heads.blueprint import HeadBlueprint
from specdec.checkpoints.heads.configs import with_stored_sizes
from specdec.checkpoints.hub import CONFIG, find_checkpoint
from specdec.checkpoints.loading import load, read_weights
from specdec.checkpoints.tensors import SINGLE, PickleOnlyError, list_tensors
from specdec.contracts import Model, ModelInfo
from specdec.errors import SpecdecError, check_integer, check_type
from specdec.io.files import read_json
from specdec.models import Transformer
from specdec.models.encoder import EncoderDecoder
from specdec.models.heads import DraftHead, Heads, Signature
from specdec.models.heads.draft_head import depth_of
from specdec.models.placement import Placement
from specdec.models.precision import Precision
from specdec.models.sharding import mesh_of

_ROWS_AT_ONCE = 4096  # Whole panels, so that packed parts can be joined.


def load_draft(
    name_or_folder: str | os.PathLike[str],
    target: Model,
    *,
    quantize: str | None = "auto",
    revision: str | None = None,
    taps: tuple[int, ...] | None = None,
    strict: bool = True,
) -> Model | Heads:
    """Whatever the checkpoint holds: a head or a draft model. See `drafters.load`."""
    check_type("quantize", quantize, str | None, "a name such as 'int8'")
    if mtp.means_builtin_head(name_or_folder, target):
        if revision is not None:
            raise SpecdecError("A built-in head has its target's revision. Leave `revision` out.")
        blueprint, tensors = mtp.read(target)
        fitted = _fit(blueprint, target, taps, strict)
        return build_head(target.info.name, fitted, tensors, target, quantize)
    settings: Any = _like(target) | {"quantize": None if quantize == "auto" else quantize}
    try:
        draft = load(
            name_or_folder, revision=revision, replicate=bool(settings["mesh"]), **settings
        )
    except NotAModelError:
        name = os.fspath(name_or_folder)
    else:
        if taps is not None:
            raise SpecdecError(f"{name_or_folder} is not a published head. Leave `taps` out.")
        if isinstance(draft, Heads) and not strict:
            return dataclasses.replace(draft, trained_for=Signature(draft.trained_for.name))
        return draft

    def describe(folder: Path, tensors: Tensors | None = None) -> HeadBlueprint:
        config = with_stored_sizes(read_json(folder / CONFIG), tensors or {})
        with explained(f"Cannot use the {CONFIG} of {name}."):
            blueprint = read_head(config, depth_of(target))
        return _fit(blueprint, target, taps, strict)

    try:
        folder = find_checkpoint(name, revision, vet=describe)
        blueprint = describe(folder, tensors := list_tensors(folder))
    except PickleOnlyError:
        raise SpecdecError(
            f"{name} has its weights only as pickle files, which can run code and are never "
            "opened. If you trust them, convert them in a local copy, with safetensors.torch."
            f"save_file(torch.load('pytorch_model.bin', 'cpu', weights_only=True), {SINGLE!r})."
        ) from None
    return build_head(name, blueprint, tensors, target, quantize)


def head_placement(target: Model, quantize: str | None = "auto") -> Placement:
    """A head lies where its target does. On the CPU kernels, "auto" is int8."""
    settings = _like(target)
    replicate = bool(settings["mesh"]) and not getattr(target, "is_split", False)
    if quantize == "auto":
        quantize = "int8" if Precision.choose(None, None, settings["native"]).native else None
    return Placement.choose(quantize=quantize, replicate=replicate, on_host=False, **settings)


def build_head(
    name: str, blueprint: HeadBlueprint, tensors: Tensors, target: Model, quantize: str | None
) -> DraftHead:
    """Reads the weights of a head whose config has been checked against `target`."""
    placement = head_placement(target, quantize)
    with explained(f"Cannot load {name}."):
        blueprint, tensors = blueprint.adapt(tensors)
        recipes, structure = jax.tree.flatten(blueprint.recipes())
        check_tensors(recipes, tensors)
    params = jax.tree.unflatten(
        structure, read_weights(recipes, tensors, [placement] * len(recipes))
    )
    head = blueprint.fitted(blueprint.build(params, placement.precision, ModelInfo(name)), target)
    ids = None if head.token_ids is None else jnp.asarray(head.token_ids)
    head = dataclasses.replace(head, token_ids=ids, is_split=placement.shards > 1)
    return with_quantized_output(head, target, placement.precision.quantize)


def with_quantized_output(head: DraftHead, target: Model, quantize: str | None) -> DraftHead:
    """On the CPU kernels, gives a head that borrows the target's output matrix a smaller copy.

    Reading that matrix is most of what a draft token costs.
    """
    if head.output_size or not (quantize and isinstance(target, Transformer) and target.native):
        return head
    table = target.params[target.config.output_table]["weight"]
    if ops.traits(table.format).bits <= ops.FORMATS[quantize].bits:
        return head
    size = table.shape[1]
    parts: list[Any] = []
    for first in range(0, size, _ROWS_AT_ONCE):
        rows = np.asarray(ops.embed(table, first + np.arange(min(_ROWS_AT_ONCE, size))))
        parts.append(ops.make_weight(rows[: size - first], quantize, native=True))
    panels = jax.device_put(np.concatenate([part.panels for part in parts]), table.panels.sharding)
    params = head.params | {"head": {"weight": ops.Packed(panels, quantize, table.shape)}}
    return dataclasses.replace(head, params=params, output_size=size)


def _like(target: Model) -> dict[str, Any]:
    """The settings of `specdec.load` that a draft takes over from its target."""
    mesh = mesh_of(target)
    target = target.model if isinstance(target, EncoderDecoder) else target
    native = target.native if isinstance(target, Transformer) else None
    dtype = target.loaded_dtype if isinstance(target, Transformer) else None
    return {"native": native, "dtype": dtype, "mesh": mesh if isinstance(mesh, Mesh) else None}


def _fit(
    blueprint: HeadBlueprint, target: Model, taps: tuple[int, ...] | None, strict: bool
) -> HeadBlueprint:
    """Applies the user's settings, and refuses another target before any weights are fetched."""
    if taps is not None:
        if not isinstance(taps, tuple | list) or len(taps) != len(blueprint.head.taps):
            raise SpecdecError(
                f"taps must be {len(blueprint.head.taps)} layer numbers, not {taps!r:.60}."
            )
        for tap in taps:
            check_integer("A tap", tap, 0)
        blueprint = blueprint.with_head(taps=tuple(map(int, taps)))
    elif blueprint.doubts_taps:
        raise SpecdecError(blueprint.doubts_taps)
    if not strict:
        blueprint = blueprint.with_head(trained_for=Signature())
    head = blueprint.head
    head.check(target)
    if strict and not head.trained_for.sample and _names_differ(head.target.name, target.info):
        raise SpecdecError(
            f"This {head.kind} head was made for {head.target.name}, not for {target.info.name}. "
            "Use that model as the target. If this one is a copy or a fine-tune of it, pass "
            "strict=False to specdec.drafters.load."
        )
    return blueprint


def _names_differ(named: str | None, info: ModelInfo) -> bool:
    """Only hub names tell. Mirrors change the owner, and fine-tunes often extend the name."""
    names = [named or "", info.name]
    if any(name.count("/") != 1 or os.path.exists(os.path.expanduser(name)) for name in names):
        return False
    wanted, found = (name.split("/")[1].lower().removeprefix("meta-") for name in names)
    return wanted not in found
