"""What `chat` and `serve` share: an `Engine` that the flags of `generate` describe."""

import dataclasses
from collections.abc import Collection
from typing import Any

from absl import flags

from specdec.cli import options
from specdec.contracts import Model
from specdec.decoding.decode import padded_eos_ids
from specdec.errors import SpecdecError, check_integer, check_number
from specdec.methods.setups import Setup
from specdec.runtime import inputs
from specdec.runtime.engine import Engine

_WITHOUT = ("chat", "coordinator", "processes", "process_id")


def define(values: flags.FlagValues, without: Collection[str] = (), **defaults: Any) -> None:
    options.define_setup(values, (*_WITHOUT, *without), max_new_tokens=1024, **defaults)
    options.define(
        values, "integer", "capacity", "Tokens of prompt and answer in a row. Default: 2,048."
    )
    options.define(
        values, "number", "prefix_gb", "Memory for prefix reuse. 0 turns it off. Default: up to 2."
    )


def setup_of(values: flags.FlagValues, fields: dict[str, Any]) -> Setup:
    """Checks the flags, before anything loads."""
    setup = Setup(**fields)
    for name in setup.changed().keys() - set(values):
        raise SpecdecError(f"{name} does not apply to this command. Remove it from the config.")
    if values["capacity"].value is not None:
        check_integer("capacity", values["capacity"].value, 2)
    if values["prefix_gb"].value is not None:
        check_number("prefix_gb", values["prefix_gb"].value, 0, 1e6)
    return setup


def load(
    values: flags.FlagValues, setup: Setup, target: Model
) -> tuple[Engine, dict[str, Any], bool]:
    """The engine, the options of its requests, and whether its answers are the target's own."""
    # Built for one row, `auto` has the slots for an empty batch, and drafts less as that fills.
    alone = dataclasses.replace(setup, batch_size=1)
    settings = alone.options(target, setup.load_drafts(target=target))
    options.note_settings(setup, settings)
    target, verifier = settings.pop("target", target), settings.pop("verifier")
    inputs.stop_strings(target, setup.stop)
    if setup.chat_options:  # Refused now, and not in every request.
        setup.encode(target, "Hi")
    padded_eos_ids(target, setup.eos_ids or ())
    if not (exact := target.exact and verifier.exact):
        options.note("LOSSY: the answers are not the target's own output.")
    prefix_gb = values["prefix_gb"].value
    engine = Engine(
        target,
        drafter=settings.pop("drafter"),
        verifier=verifier,
        batch_size=setup.batch_size,
        capacity=values["capacity"].value,
        prefix_bytes=None if prefix_gb is None else int(prefix_gb * 2**30),
    )
    del settings["batch_size"], settings["chat"]
    return engine, settings, exact
