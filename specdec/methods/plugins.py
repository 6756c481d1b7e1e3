"""Finds a plug-in by name or as `module:Class`, and reads settings for its parameters from text.

A spec is a name followed by settings, as in `lookup:min_match=2` or `my.module:Class:depth=3`.
"""

import contextlib
import hashlib
import importlib
import inspect
import json
import numbers
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType, NoneType
from typing import Any

from specdec.errors import SpecdecError
from specdec.methods.imports import own_files
from specdec.storage import store

Build = Callable[..., Any]
"""A plug-in's class, or a function that returns a plug-in."""
Fields = Mapping[str, set[str]]
"""The names of the types that each parameter takes."""

ANY = {"Any"}
_TYPES: dict[str, type] = {"int": numbers.Integral, "float": numbers.Real, "str": str}
_TYPES |= {"bool": numbers.Integral, "None": NoneType, "Optional": NoneType, "Any": object}


def listed(module: ModuleType, contract: type) -> dict[str, Any]:
    """The complete subclasses of `contract` in a module's `__all__`, by names in snake case."""
    return {
        re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower(): value
        for name in module.__all__
        if _implements(value := getattr(module, name), contract)
    }


def look_up(kind: str, table: Mapping[str, Any], name: object) -> Any:
    if not isinstance(name, str) or name not in table:
        raise SpecdecError(f"There is no {kind} {name!r:.40}. Choose from {', '.join(table)}.")
    return table[name]


def split(table: Collection[str], spec: str) -> tuple[str, list[str]]:
    """A spec's name and its settings. A name in `table` wins over a module of that name."""
    name, *settings = spec.split(":")
    if name not in table and settings and "=" not in settings[0]:
        name += f":{settings.pop(0)}"
    return name, settings


def find(kind: str, table: Mapping[str, Any], name: str, contract: type) -> Any:
    """The entry of `table`, or what `module:Class` names."""
    module, colon, attribute = name.partition(":")
    if not colon:
        return look_up(kind, table, name)
    if not callable(build := getattr(import_module(module), attribute, None)):
        raise SpecdecError(f"The module {module} has no class or function {attribute!r:.40}.")
    if not (inspect.isfunction(inspect.unwrap(build)) or _implements(build, contract)):
        raise SpecdecError(
            f"{name} is no {kind}. Name a subclass of {contract.__name__} that defines every "
            "abstract method, or a function that returns an instance of one."
        )
    return build


def import_module(name: str) -> ModuleType:
    """Imports a user's module, which may be in the current directory."""
    search_current_directory()
    try:
        return importlib.import_module(name)
    except Exception as error:  # A module can raise anything.
        raise SpecdecError(
            f"Cannot import the module {name!r:.60}: {type(error).__name__}: {error}. Name it as "
            "`import` would. It must be installed, on PYTHONPATH or in the current directory."
        ) from error


def search_current_directory() -> None:
    """Prepares to run a user's code. A console script's path lacks the current directory.

    That goes last, so that it hides no installed package.
    """
    store.forbid("weights", "programs")  # It may change how specdec converts or traces anything.
    if "" not in sys.path:
        sys.path.append("")


def code_digest(build: Build | None) -> str | None:
    """A digest of a user's plug-in: its file, and the user's other files that this imports.

    None for ours, or if it has no file.
    """
    if build is not None:
        with contextlib.suppress(TypeError, OSError):
            path = Path(inspect.getfile(defined := inspect.unwrap(build)))
            if not path.is_relative_to(Path(__file__).parents[1]):
                package = getattr(inspect.getmodule(defined), "__package__", None)
                code = b"".join(file.read_bytes() for file in own_files(path, package))
                return hashlib.sha256(code).hexdigest()[:12]
    return None


def parameters(build: Build) -> tuple[Fields, set[str]]:
    """Each parameter's scalar types, if it has any, and the parameters without a default."""
    fields, required = {}, set()
    for name, each in inspect.signature(build).parameters.items():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        # Read as words, since an annotation may be a string that cannot be evaluated.
        annotation = Any if each.annotation is each.empty else each.annotation
        fields[name] = set(re.findall(r"\w+", inspect.formatannotation(annotation)))
        if not fields[name] <= _TYPES.keys() - ANY:
            fields[name] = {type(each.default).__name__} & _TYPES.keys() or fields[name] & ANY
        if each.default is each.empty:
            required.add(name)
    return fields, required


def read_settings(fields: Fields, settings: list[str]) -> dict[str, Any]:
    """The values of `key=text` settings."""
    pairs = (setting.partition("=")[::2] for setting in settings)
    return {key: text if "str" in fields.get(key, ()) else parse(text) for key, text in pairs}


def parse(text: str) -> Any:
    """A number or a switch, or else the text itself. No text turns a switch on."""
    try:
        return json.loads(text.lower() or "true")
    except ValueError:
        return text


def check_keys(
    owner: str, given: Collection[str], known: Collection[str], word: str = "key"
) -> None:
    if unknown := [key for key in given if key not in known]:
        choices = ", ".join(known) or "none"
        raise SpecdecError(f"{owner} has an unknown {word}, {unknown[0]!r:.40}. It has: {choices}.")


def check_settings(
    owner: str, fields: Fields, required: set[str], settings: Mapping[str, Any]
) -> None:
    """Refuses an unknown name, a value of the wrong type, and a missing setting."""
    check_keys(owner, settings, [name for name in fields if fields[name]], "option")
    for key, value in settings.items():
        types = fields[key]
        fits = any(isinstance(value, _TYPES[name]) for name in types)
        if not fits or (isinstance(value, bool) and not types & {"bool", "Any"}):
            wanted = " or ".join(sorted(types - {"None", "Optional"}))
            raise SpecdecError(f"{key} of {owner} takes {wanted} values, not {value!r:.60}.")
    for key in sorted(required - settings.keys()):
        remedy = f"Add :{key}=VALUE" if fields.get(key) else "Name a function that passes it"
        raise SpecdecError(f"{owner} needs {key}, which has no default. {remedy}.")


def make(contract: type, build: Build, /, **settings: Any) -> Any:
    """Calls `build`, and refuses a result that is another kind of plug-in."""
    if not isinstance(made := build(**settings), contract):
        name = getattr(build, "__name__", build)
        raise SpecdecError(f"{name} must return a {contract.__name__}, not {type(made).__name__}.")
    return made


def _implements(value: object, contract: type) -> bool:
    return isinstance(value, type) and issubclass(value, contract) and not inspect.isabstract(value)
