"""Describes the public names and flags of whichever specdec is installed, as JSON values."""

import dataclasses
import importlib
import inspect

from absl import flags

from specdec.cli.main import COMMANDS

LISTED = [
    "specdec",
    *(f"specdec.{name}" for name in ("drafters", "verifiers", "early_exit", "training")),
    *(f"specdec.{name}" for name in ("analysis", "testing", "display", "models", "ops")),
    "specdec.io.prompts",
]
"""The modules whose `__all__` is public."""


def find(path):
    """What `from module import name` gives for "module:name"."""
    module, _, name = path.partition(":")
    return getattr(__import__(module, fromlist=[name]), name)


def parameters(function):
    """As in "a b= * c=": `=` marks a default, and the names after a star are keywords."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}
        words.append(stars.get(each.kind, each.name + "=" * (each.default is not each.empty)))
    return " ".join(words)


def describe(value):
    if inspect.isclass(value):
        return _describe_class(value)
    if isinstance(value, dict):
        return {"attributes": " ".join(value)}
    is_function = inspect.isfunction(getattr(value, "__wrapped__", value))
    return {"methods": {"()": parameters(value)}} if is_function else {}


def _describe_class(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("specdec")]
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    names = sorted({name for base in ours for name in vars(base)} | set(fields))
    names = [name for name in names if not name.startswith("_")]
    methods = {n: parameters(m) for n in names if inspect.isroutine(m := getattr(cls, n, None))}
    if inspect.isfunction(cls.__init__):
        methods["()"] = parameters(cls)
    abstract = sorted(getattr(cls, "__abstractmethods__", ()))
    return {"attributes": " ".join(names), "abstract": " ".join(abstract), "methods": methods}


def command_flags():
    """Each command's flags, as "name:type"."""
    found = {}
    for command in COMMANDS:
        values = flags.FlagValues()
        importlib.import_module(f"specdec.cli.{command}").define(values)
        found[command] = sorted(f"{name}:{values[name].flag_type()}" for name in values)
    return found
