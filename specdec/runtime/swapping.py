"""Puts other weights in the place of an engine's, so that its compiled programs still fit."""

import dataclasses
from typing import Any

import jax
import numpy as np

from specdec.contracts import Drafter, Model
from specdec.decoding.decode import check_plugin, make_decoder
from specdec.decoding.loop import Decoder
from specdec.errors import SpecdecError
from specdec.ops.platforms import platform

_REMEDY = "Make it with `with_arrays`, or with the settings of the old one, or make a new Engine."


def replaced(decoder: Decoder, target: Model | None, drafter: Drafter | None) -> Decoder:
    """The decoder with these parts, which must have the form of its own."""
    if target is None and drafter is None:
        raise SpecdecError("update needs a target, a drafter or both.")
    if target is not None:
        check_plugin("target", target, Model, "model.with_arrays(arrays)")
        _check_form("target", decoder.target, target)
        pairs = zip(jax.tree.leaves(decoder.target), jax.tree.leaves(target), strict=True)
        newer = {id(old): new for old, new in pairs if np.ndim(old)}
        # It is not checked again: a head's signature would refuse weights that have moved on.
        follower = jax.tree.map(lambda leaf: newer.get(id(leaf), leaf), decoder.drafter)
        decoder = dataclasses.replace(decoder, target=target, drafter=follower)
    if drafter is None:
        return decoder
    check_plugin("drafter", drafter, Drafter, "specdec.drafters.DraftModel(model)")
    _check_form("drafter", decoder.drafter, drafter)
    return make_decoder(decoder.target, drafter, decoder.verifier)


def settled(decoder: Decoder) -> Decoder:
    """On an accelerator, commits the arrays to their devices, as those of a trainer will be.

    JAX compiles anew for a committed array, and only a copy through the host undoes that.
    """
    if platform() == "cpu":
        return decoder
    return jax.tree.map(
        lambda x: jax.device_put(x, x.sharding) if isinstance(x, jax.Array) else x, decoder
    )


def placed_like(new: Decoder, old: Decoder) -> Decoder:
    """Each array where the old one lies, and committed only if that is."""

    def place(new: Any, old: Any) -> Any:
        if getattr(old, "committed", False):
            return jax.device_put(new, old.sharding)
        return jax.device_put(np.asarray(new)) if getattr(new, "committed", False) else new

    return jax.tree.map(place, new, old)


def _check_form(role: str, old: Any, new: Any) -> None:
    if difference := _difference(role, old, new):
        raise SpecdecError(f"The new {role} has another form: {difference}. {_REMEDY}")
    for path, leaf in jax.tree.leaves_with_path(new):
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            raise SpecdecError(
                f"`{role}{jax.tree_util.keystr(path)}` has been deleted, as by a training step "
                "that it was donated to. Pass the arrays that the step has returned."
            )


def _difference(path: str, old: Any, new: Any) -> str | None:
    """The first thing that would compile again."""
    if jax.tree_util.all_leaves([old, new]):
        before, after = (f"{x.dtype}{list(x.shape)}" for x in map(jax.typeof, (old, new)))
        return None if before == after else f"`{path}` is {after}, and was {before}"
    if type(old) is not type(new):
        return f"`{path}` is a {type(new).__name__}, and was a {type(old).__name__}"
    (ours, outline), (theirs, other) = map(_children, (old, new))
    if outline == other:
        found = (
            _difference(path + jax.tree_util.keystr(key), first, second)
            for (key, first), (_, second) in zip(ours, theirs, strict=True)
        )
        return next(filter(None, found), None)
    for field in dataclasses.fields(old) if dataclasses.is_dataclass(old) else ():
        before, after = getattr(old, field.name), getattr(new, field.name)
        if field.metadata.get("static") and before != after:
            return f"`{path}.{field.name}` is {after!r:.200}, and was {before!r:.200}"
    return f"`{path}` has other entries"


def _children(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
