"""Picks the subcommand, parses its flags, and turns bad input into a short message."""

import contextlib
import errno
import gc
import importlib
import itertools
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from absl import flags

# Nothing here imports JAX, which takes a second. That waits until a command has been chosen.
from specdec.cli import streams, waiting
from specdec.errors import SpecdecError
from specdec.storage import store

# Each is a module of this package with `define(values)` and `main(values, arguments)`.
COMMANDS = {
    "generate": "Answer a prompt, or a file of prompts.",
    "chat": "Hold a conversation in the terminal.",
    "serve": "Serve OpenAI's API.",
    "demo": "Show plain and speculative decoding side by side.",
    "bench": "Benchmark methods against plain decoding on your prompts.",
    "estimate": "Predict what a draft model will gain, in a short run.",
    "tune": "Search for the fastest set-up, and write its config.",
    "train": "Train a head that makes a model faster, or fine-tune a model.",
    "index": "Build the index of your own text for --method=corpus.",
}
_WRITE_FILES = ("bench", "tune", "train", "index")
_ANSWER = ("generate", "demo", "chat", "serve")


def main(argv: Sequence[str]) -> int:
    """Runs `specdec ARGV...` and returns its exit status."""
    if not argv:
        streams.note(_usage())
        return 2
    try:
        try:
            _run_command(argv)
        finally:
            if sys.stdout is not None:
                streams.check_output()
    except BrokenPipeError:
        return 141  # The reader has left.
    except (SpecdecError, flags.Error) as error:
        streams.note(f"specdec: {error}")
        return 2
    except OSError as error:
        is_full = error.errno == errno.ENOSPC and error.filename is None
        cause = f"Cannot write the output: {error.strerror}" if is_full else error
        streams.note(f"specdec: {cause}. Check the path and the free space, and start again.")
        return 2
    except (RuntimeError, ValueError) as error:
        import jax

        from_collective = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
        if not (from_collective and jax.distributed.is_initialized()):
            raise
        streams.note(f"specdec: This or another host has failed: {error!s:.500}")
        return 1
    return 0


def _usage() -> str:
    listing = "".join(f"  {name:<10}{summary}\n" for name, summary in COMMANDS.items())
    return f"Usage: specdec COMMAND [--flags]\n\n{listing}\nEach command has --help."


def _run_command(argv: Sequence[str]) -> None:
    name = argv[0]
    wants_help = bool({"--help", "-h"} & set(argv))
    if name not in _WRITE_FILES or wants_help:
        streams.check_output()
    elif sys.stdout is None:
        streams.note("specdec: Standard output is closed, so the results go only to their files.")
    if name in ("help", "--help", "-h"):
        print(_usage())
        return
    if name not in COMMANDS:
        raise SpecdecError(f"There is no command {name!r}. Choose from {', '.join(COMMANDS)}.")
    from specdec.cli import options
    from specdec.decoding import compiling
    from specdec.methods import plugins

    command: Any = importlib.import_module(f"specdec.cli.{name}")
    # A registry of its own, so that another command's flags are refused.
    values = flags.FlagValues()
    command.define(values)
    options.define(values, "list", "plugins", "Modules to import first, which register names.", [])
    if wants_help:
        print(f"{command.__doc__}\n{values.get_help(include_special_flags=False)}")
        return
    arguments = values(list(argv))[1:]
    if arguments and not getattr(command, "TAKES_ARGUMENTS", False):
        raise SpecdecError(
            f"{arguments[0]!r} is not a flag. Write flags as --name=value, and quote their values."
        )
    for module in values["plugins"].value or ():
        plugins.import_module(module)
    with compiling.announced():
        command.main(values, arguments)


def _start_up(argv: Sequence[str]) -> None:
    """Imports the command, and turns on what is kept on disk."""
    gc.disable()  # Imports make many objects and no garbage.
    from specdec.storage import memory, programs
    from specdec.storage.compilation import cache_compilations

    if argv[0] == "train":
        memory.keep_freed()
    cache_compilations()
    if argv[0] in _ANSWER:
        store.keep_all()
        # What a file says can change, even to several hosts, which must join before JAX starts.
        if not any(re.match("--?(config|flagfile)", word) for word in argv):
            with contextlib.suppress(SpecdecError):  # `main` comes upon it again, and reports it.
                programs.preload(_without_prompts(argv))
    importlib.import_module(f"specdec.cli.{argv[0]}")
    gc.freeze()
    gc.enable()


def _without_prompts(argv: Sequence[str]) -> list[str]:
    """The words of a command line that choose its programs."""
    is_prompt = re.compile("--?(prompts?|seed)(=|$)").match
    pairs = itertools.pairwise(["", *argv])
    return [x for last, x in pairs if not is_prompt(x) and ("=" in last or not is_prompt(last))]


def run() -> None:
    """The console script."""
    warnings.formatwarning = lambda message, *_, **__: f"specdec: {message}\n"
    streams.open_closed()
    waiting.show_notices()
    if sys.argv[1:2] == ["train"]:
        sys.stderr = streams.QuietOnFullDisk(sys.stderr)
    if sys.stdout is not None:
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    saves_nothing = sys.argv[1:2] in (["generate"], ["demo"], ["estimate"])
    if saves_nothing:
        waiting.exit_soon_after_interrupt()
    try:
        if sys.argv[1:2] and sys.argv[1] in COMMANDS:
            _start_up(sys.argv[1:])
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        if saves_nothing:
            # A compilation may still be running, and can crash an interpreter that shuts down.
            os._exit(waiting.INTERRUPTED)
        sys.exit(waiting.INTERRUPTED)
    finally:
        streams.write_error("")  # A warning that could not be written would change the status.
