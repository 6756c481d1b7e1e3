"""Keys that change whenever what is stored under them would.

A key has two parts: the environment, which covers all of specdec's code, and a description of the
arguments. Only specdec's own types are described, since no key covers the code of any other.
"""

import dataclasses
import enum
import hashlib
import types
from typing import Any

import jax
import numpy as np
import psutil

from specdec.storage import environment

_PLAIN = (types.NoneType, bool, int, float, str, bytes)
_CONTAINERS = (types.NoneType, tuple, list, dict)


class NoKeyError(Exception):
    """The result may depend on something that a key cannot cover, so it must not be kept."""


def key_for(*parts: Any) -> str:
    """A file name for what this machine and this code make of `parts`, which are plain values."""
    return digest(environment.compiling_environment(), code_digest(), parts)


def digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def is_one_cpu_device() -> bool:
    """Elsewhere, results also depend on where arrays lie, and hosts would have to agree."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def code_digest(*folders: str) -> str:
    """Covers the sources and kernels in these folders of the package, or in all of it."""
    try:
        found, files = environment.hash_code(folders)
    except OSError as error:
        raise NoKeyError(error) from error
    # An editable install can change under a running process, whose code is then not on the disk.
    try:
        if max(path.stat().st_ctime for path in files) < _launch_time():
            return found
    except (OSError, ValueError):
        pass
    raise NoKeyError("specdec's files have changed since this process began")


def _launch_time() -> float:
    return psutil.Process().create_time()


def describe_array(leaf: Any) -> tuple:
    """All that tracing sees of a leaf."""
    try:
        kind = jax.typeof(leaf)
    except TypeError as error:
        raise NoKeyError(error) from error
    if not kind.sharding.mesh.empty:
        raise NoKeyError("an array lies on a mesh")
    return kind.shape, str(kind.dtype), kind.weak_type


def describe_tree(tree: Any, *, whole: bool = False) -> tuple | None:
    """A pytree's structure, with its static fields."""
    if (node := tree.node_data()) is None:
        return None
    kind, settings = node
    name = kind.__name__ if kind in _CONTAINERS else _name(kind)
    children = [describe_tree(child, whole=whole) for child in tree.children()]
    return name, describe(settings, whole=whole), children


def describe(value: Any, *, whole: bool = False) -> Any:
    """A static value as plain values.

    Like `jax.jit`, it leaves out the fields that are not compared. With `whole`, it refuses them.
    """
    if type(value) in _PLAIN or isinstance(value, np.dtype):
        return repr(value)
    if type(value) in (tuple, list):
        return [describe(item, whole=whole) for item in value]
    if isinstance(value, type | types.FunctionType):
        return _name(value)
    if isinstance(value, jax.tree_util.PyTreeDef):
        return describe_tree(value, whole=whole)
    name = _name(type(value))
    if isinstance(value, enum.Enum):
        return name, value.name
    if isinstance(value, tuple):
        return name, describe(tuple(value), whole=whole)
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.eq:  # type: ignore[union-attr]
        fields = dataclasses.fields(value)
        if not whole or all(field.compare for field in fields):
            return name, describe(
                [getattr(value, x.name) for x in fields if x.compare], whole=whole
            )
    raise NoKeyError(f"{name} is not plain data")


def _name(definition: Any) -> str:
    """The name of a class or function that is specdec's, and closes over nothing."""
    name = f"{definition.__module__}.{definition.__qualname__}"
    # A function may have copied the name of one that it wraps, so its code has to be ours too.
    code = getattr(definition, "__code__", None)
    is_ours = name.startswith("specdec.") and "<" not in name
    if code is not None:
        is_ours &= not code.co_freevars and code.co_filename.startswith(str(environment.PACKAGE))
    if not is_ours:
        raise NoKeyError(f"{name} is not defined at the top of one of specdec's modules")
    return name
