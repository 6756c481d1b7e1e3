"""Prints docs/flags.md from the commands' own flags. `make format` rewrites the page."""

import dataclasses
import importlib

from absl import flags

from specdec.cli import options
from specdec.cli.main import COMMANDS
from specdec.methods.setups import Setup

_OF_METHODS = {field.name for field in dataclasses.fields(Setup) if field.metadata["of_method"]}
_HEAD = """\
# Flags

This page is written from the commands' own help by `make format`. [Generating](generating.md)
explains output and config files. A switch is turned off with `no` before its name, as in
`--nochat`. Lists are separated by commas. Every command also takes `--plugins=MODULE,...`, which
imports modules that [register names](plugins.md#in-the-commands).

## The set-up

These flags are also the keys of a `--config` file. The sections below say which commands take them.
"""


def table(listed: list[flags.Flag]) -> str:
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for flag in listed:
        default = "" if flag.default is None else f"`{flag.default}`"
        # absl adds advice of its own below the first line.
        rows.append(f"| `--{flag.name}` | {default} | {flag.help.splitlines()[0].rstrip(';')} |")
    return "\n".join(rows) + "\n"


def page() -> str:
    setup = flags.FlagValues()
    options.define_setup(setup)
    parts = [_HEAD, table([setup[name] for name in setup])]
    for command, summary in COMMANDS.items():
        values = flags.FlagValues()
        importlib.import_module(f"specdec.cli.{command}").define(values)
        shared = [n for n in setup if n in values and table([values[n]]) == table([setup[n]])]
        if "mesh" in shared:
            absent = [name for name in setup if name not in values]
            missing = ", ".join(f"`--{name}`" for name in absent if name not in _OF_METHODS)
            if _OF_METHODS & set(absent):
                missing += " and the options of methods"
            summary += f" It takes the set-up{missing and f', but for {missing}'}."
        own = [values[name] for name in values if name not in shared or "mesh" not in shared]
        parts += [f"## specdec {command}\n\n{summary}\n", table(own)]
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
