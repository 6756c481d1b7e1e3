"""Picks the subcommand, parses its flags, and turns bad input into a short message."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
from absl import flags

from specdec.cli import options
from specdec.errors import SpecdecError
from specdec.io.compilation import cache_compilations
from specdec.io.escaping import for_terminal
from specdec.methods import plugins

# Each is a module of this package with `define(values)` and `main(values, arguments)`.
COMMANDS = {
    "generate": "Answer a prompt, or a file of prompts.",
    "demo": "Show plain and speculative decoding side by side.",
    "bench": "Benchmark methods against plain decoding on your prompts.",
    "estimate": "Predict what a draft model will gain, in a short run.",
    "tune": "Search for the fastest set-up, and write its config.",
    "train": "Fine-tune a model, or train a drafter for it.",
    "index": "Build the index of your own text for --method=corpus.",
}


def main(argv: Sequence[str]) -> int:
    """Runs `specdec ARGV...` and returns its exit status."""
    if not argv or argv[0] in ("help", "--help", "-h"):
        listing = "".join(f"  {name:<10}{summary}\n" for name, summary in COMMANDS.items())
        usage = f"Usage: specdec COMMAND [--flags]\n\n{listing}\nEach command has --help."
        print(usage, file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    try:
        _run_command(argv)
    except (SpecdecError, flags.Error) as error:
        print(f"specdec: {for_terminal(str(error))}", file=sys.stderr)
        return 2
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # Collectives raise either.
        if not jax.distributed.is_initialized():
            raise
        cause = for_terminal(f"{error!s:.500}")
        print(f"specdec: This or another host has failed: {cause}", file=sys.stderr, flush=True)
        return 1
    return 0


def _run_command(argv: Sequence[str]) -> None:
    name = argv[0]
    if name not in COMMANDS:
        raise SpecdecError(f"There is no command {name!r}. Choose from {', '.join(COMMANDS)}.")
    command: Any = importlib.import_module(f"specdec.cli.{name}")
    # A registry of its own, so that another command's flags are refused.
    values = flags.FlagValues()
    command.define(values)
    options.define(values, "list", "plugins", "Modules to import first, which register names.", [])
    if {"--help", "-h"} & set(argv):
        print(f"{command.__doc__}\n{values.get_help(include_special_flags=False)}")
        return
    arguments = values(list(argv))[1:]
    if arguments and not getattr(command, "TAKES_ARGUMENTS", False):
        raise SpecdecError(
            f"{arguments[0]!r} is not a flag. Write flags as --name=value, and quote their values."
        )
    for module in values["plugins"].value or ():
        plugins.import_module(module)
    command.main(values, arguments)


def run() -> None:
    """The console script."""
    warnings.formatwarning = lambda message, *_, **__: f"specdec: {message}\n"
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    cache_compilations()
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # The reader has left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
