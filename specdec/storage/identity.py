"""Decides whether a stored run is the one being asked for, even if classes have gained fields.

An identity is a tree of JSON values, which a run stores whole. A field that the stored run lacks
did not exist then, so that run behaved as the field's default does. See docs/compatibility.md.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_ABSENT = "<absent>"

# A hash cannot be compared field by field, so it always covers the fields that hashes began with:
# those of TransformerConfig, Rope, Stretch and the kinds of Example. Never add to this list.
_FIRST_HASHED = """vocab_size width layers heads kv_heads head_dim mlp_width max_context tied_head
embedding_scale logit_cap rope windows window_rope attention_scale scale_by_depth attention_cap
activation gated parallel layer_norm norm_eps head_norms output_norms qkv_bias out_bias mlp_bias
theta fraction stretch amplitude factor original_context slow_turns fast_turns whole_indices
prompt answer group starts states reference index"""


@dataclasses.dataclass(frozen=True)
class Flexible:
    """A value of an identity. An older run may have stored whatever `pattern` matches instead."""

    value: Any
    pattern: str = _ABSENT


def field_values(record: Any, convert: Callable[[Any], Any] = lambda x: x) -> dict[str, Any]:
    """The identity of a dataclass. An older run may lack the fields that are at their defaults."""
    values = {name: convert(value) for name, value in vars(record).items()}
    return values | {name: Flexible(values[name]) for name in _unset(record)}


def call_pattern(part: Any, describe: Callable[[Any], str]) -> str:
    """Matches `describe(part)`, a call like "Lookup(length=7)", with any defaults left out."""
    if isinstance(part, list | tuple):
        return rf"\[{', '.join(call_pattern(item, describe) for item in part)}\]"
    if not describe(part).startswith(f"{type(part).__name__}("):
        return re.escape(describe(part))
    shown = {name: value for name, value in _fields(part).items() if value is not None}
    marks = dict.fromkeys(_unset(part), "?")
    groups = (f"({k}={call_pattern(x, describe)}(, )?){marks.get(k, '')}" for k, x in shown.items())
    return rf"{type(part).__name__}\({''.join(groups)}\)"


def as_json(identity: Any) -> Any:
    """The plain values to store."""
    return json.loads(json.dumps(identity, default=lambda flexible: flexible.value))


def differences(stored: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, tuple]:
    """The stored and the present value of each key that differs."""
    pairs = {k: (stored.get(k, _ABSENT), identity.get(k, _ABSENT)) for k in {**identity, **stored}}
    return {k: (old, as_json(new)) for k, (old, new) in pairs.items() if not _agrees(old, new)}


def hashed_fields(record: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a hash covers: the fields that it always has, and the later ones that are set."""
    # The fields of a user's own subclass have always been hashed.
    ours = [cls for cls in type(record).__mro__ if cls.__module__.startswith("specdec.")]
    later = {f.name for cls in ours for f in dataclasses.fields(cls)} - set(_FIRST_HASHED.split())
    first = {name: value for name, value in _fields(record).items() if name not in later}
    return first, {name: getattr(record, name) for name in sorted(later and later - _unset(record))}


def arrays_digest(tree: Any) -> str:
    """Changes with any number in a pytree's arrays. With several hosts, all must call it."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            leaf = multihost_utils.process_allgather(leaf, tiled=True)
        elif isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if isinstance(leaf, jax.Array | np.ndarray):
            hashed.update(np.asarray(leaf).ravel().view(np.uint8).data)
    return hashed.hexdigest()[:16]


def stable_repr(value: Any) -> str:
    """`repr`, without the later fields that are at their defaults."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    shown = (f"{k}={stable_repr(x)}" for fields in hashed_fields(value) for k, x in fields.items())
    return f"{type(value).__qualname__}({', '.join(shown)})"


def _agrees(stored: Any, current: Any) -> bool:
    if isinstance(current, Flexible):
        return bool(re.fullmatch(current.pattern, str(stored))) or _agrees(stored, current.value)
    if isinstance(current, dict) and isinstance(stored, dict):
        return not differences(stored, current)
    return stored == as_json(current)


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _unset(record: Any) -> set[str]:
    """The fields that are at their defaults."""
    fields: Any = dataclasses.fields(record)
    usual = (f.default_factory() if callable(f.default_factory) else f.default for f in fields)
    pairs = zip(_fields(record).items(), usual, strict=True)
    return {name for (name, value), default in pairs if np.array_equal(value, default)}
