"""The flags that describe a `Setup`."""

import json
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from absl import flags

from specdec.cli.streams import note as note
from specdec.errors import SpecdecError
from specdec.io.prompts import PromptRecord, read_prompts
from specdec.methods.config_files import read_config
from specdec.methods.registry import describe_method
from specdec.methods.setups import FIELDS, LISTS, TYPES, Setup

ENCODING_HELP = "The file's encoding, such as cp1251. By default, detected."

_DEFINERS: dict[str, Any] = {
    "text": flags.DEFINE_string,
    "texts": flags.DEFINE_multi_string,
    "list": flags.DEFINE_list,
    "integer": flags.DEFINE_integer,
    "number": flags.DEFINE_float,
    "switch": flags.DEFINE_bool,
}
_KINDS = {str: "text", int: "integer", float: "number", bool: "switch"}


def define(values: flags.FlagValues, kind: str, name: str, about: str, default: Any = None) -> None:
    _DEFINERS[kind](name, default, about, flag_values=values, module_name="Flags")


def define_setup(values: flags.FlagValues, without: Collection[str] = (), **defaults: Any) -> None:
    """Defines `--config` and a flag for each field of `Setup`."""
    define(values, "text", "config", "A JSON or ml_collections file of these flags. Flags win.")
    for name, field in FIELDS.items():
        if name not in without:
            default = defaults.get(name, None if field.default == () else field.default)
            # A stop string may hold a comma, so its flag is repeated instead.
            kind = "texts" if name == "stop" else "list" if name in LISTS else None
            define(values, kind or _KINDS[TYPES[name]], name, field.metadata["help"], default)


def setup_fields(values: flags.FlagValues, without: Collection[str] = ()) -> dict[str, Any]:
    """The command's defaults, overridden by the config file, overridden by the flags given."""
    names = [name for name in FIELDS if name in values and name not in without]
    config = {} if values["config"].value is None else read_config(values["config"].value)
    given: dict[str, Any] = {name: values[name].value for name in names if values[name].present}
    for name in given.keys() & {"length", "exit_layers", "eos_ids"}:
        if not all(size.isdecimal() for size in given[name]):
            raise SpecdecError(f"--{name} takes whole numbers, not {','.join(given[name])!r}.")
        given[name] = [int(size) for size in given[name]]
    return {name: values[name].value for name in names} | config | given


def define_prompt_file(values: flags.FlagValues) -> None:
    define(values, "text", "prompts", "A file of prompts, or - for standard input.")
    define(values, "text", "field", "The key or column that holds the prompts.")
    define(values, "text", "encoding", ENCODING_HELP)


def prompt_records(values: flags.FlagValues) -> Iterator[PromptRecord]:
    path, field, encoding = (values[name].value for name in ("prompts", "field", "encoding"))
    return read_prompts(str(path), field=field, encoding=encoding)


def note_settings(setup: Setup, settings: Mapping[str, Any]) -> None:
    """Tells the user what is in force. `settings` is the result of `Setup.options`."""
    note(f"Settings: {json.dumps(setup.changed(), ensure_ascii=False)}")
    note(f"Method {setup.method}: {describe_method(settings)}")
    if setup.sampling:
        parts = settings["sampling"], *settings.get("processors", ())
        note(f"From the checkpoint: {', '.join(map(str, parts))}")


def reserve_stdout() -> None:
    """Sends to standard error what native libraries print, as the CPU's collectives do."""
    sys.stdout.flush()
    ours = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = os.fdopen(ours, "w", encoding=sys.stdout.encoding, errors="backslashreplace")
