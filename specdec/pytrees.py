"""Frozen dataclasses that pass through `jax.jit`."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

_T = TypeVar("_T")


def static(**options: Any) -> Any:
    """A field that sets a shape: changing it compiles again. Takes `dataclasses.field` options."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[_T]) -> type[_T]:
    """Makes `cls` a frozen dataclass whose fields are leaves unless marked `static()`.

    JAX rebuilds pytrees around tracers and placeholders. That skips `__post_init__` here, so a
    class can check its settings there.
    """
    record: Any = dataclasses.dataclass(frozen=True)(cls)
    fields = dataclasses.fields(record)
    fixed = tuple(field.name for field in fields if field.metadata.get("static"))
    traced = tuple(field.name for field in fields if field.name not in fixed)

    def flatten(value: _T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(value, name) for name in traced], tuple(getattr(value, n) for n in fixed)

    def flatten_with_keys(value: _T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, settings = flatten(value)
        return list(zip(map(jax.tree_util.GetAttrKey, traced), children, strict=True)), settings

    def unflatten(settings: tuple[Any, ...], children: Iterable[Any]) -> _T:
        value = object.__new__(record)
        vars(value).update(zip(fixed + traced, (*settings, *children), strict=True))
        return value

    jax.tree_util.register_pytree_with_keys(record, flatten_with_keys, unflatten, flatten)
    return record


@dataclasses.dataclass(frozen=True)
class Structure:
    """A pytree's structure and the types of its leaves. Equal ones are usually one object."""

    tree: Any
    types: tuple[str, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.tree, self.types))


@functools.lru_cache(maxsize=64)
def _structure(tree: Any, types: tuple[Any, ...]) -> Structure:
    return Structure(tree, tuple(map(repr, types)))


@pytree
class Flat:
    """A pytree that was flattened once, for weights that go into a program in every round."""

    leaves: list[Any]
    structure: Structure = static()

    @classmethod
    def of(cls, tree: Any) -> "Flat":
        leaves, structure = jax.tree.flatten(tree)
        return cls(leaves, _structure(structure, tuple(map(jax.typeof, leaves))))

    @staticmethod
    def opened(tree: Any) -> Any:
        """With each `Flat` in it replaced by what it was made of."""

        def whole(node: Any) -> Any:
            return node.structure.tree.unflatten(node.leaves) if is_flat(node) else node

        return jax.tree.map(whole, tree, is_leaf=is_flat)


def is_flat(node: Any) -> bool:
    return type(node) is Flat


def replace_unchecked(record: _T, **fields: Any) -> _T:
    """`dataclasses.replace` without `__post_init__`, whose checks may need real arrays."""
    changed = object.__new__(type(record))
    vars(changed).update(vars(record) | fields)
    return changed


def tree_bytes(tree: Any) -> int:
    """The size of a pytree's arrays, which may be shapes alone."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
