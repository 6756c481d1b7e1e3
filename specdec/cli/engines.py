"""What `chat` and `serve` share: an `Engine` that the flags of `generate` describe."""

import dataclasses
from collections.abc import Collection
from typing import Any

from absl import flags

from specdec.cli import options
from specdec.contracts import Model
from specdec.decoding.decode import padded_eos_ids
from specdec.errors import SpecdecError, check_integer, check_number
from specdec.io.files import read_given
from specdec.methods.setups import Setup
from specdec.prompting import inputs
from specdec.runtime.engine import Engine
from specdec.runtime.request import DEFAULT_TOKENS, UNLIMITED
from specdec.text.tokenizer import Tokenizer

_WITHOUT = ("chat", "coordinator", "processes", "process_id")


def define(values: flags.FlagValues, without: Collection[str] = (), **defaults: Any) -> None:
    options.define_setup(values, (*_WITHOUT, *without), max_new_tokens=None, **defaults)
    values["max_new_tokens"].help = "The limit for each answer. Default: the end of the context."
    for kind, name, about in (
        ("number", "memory_gb", "Memory for all caches. Default: up to half of what is free."),
        ("integer", "capacity", "The most tokens of prompt and answer. Default: the context."),
        ("number", "prefix_gb", "The most of that memory for prefix reuse. 0 turns it off."),
        ("text", "chat_template", "A Jinja file to use in place of the model's chat template."),
    ):
        options.define(values, kind, name, about)


def setup_of(values: flags.FlagValues, fields: dict[str, Any]) -> Setup:
    """Checks the flags, before anything loads."""
    if fields["max_new_tokens"] is None:
        fields = fields | {"max_new_tokens": UNLIMITED}
    setup = Setup(**fields)
    for name in setup.changed().keys() - set(values):
        raise SpecdecError(f"{name} does not apply to this command. Remove it from the config.")
    if values["capacity"].value is not None:
        check_integer("capacity", values["capacity"].value, 2)
    for name, lowest in (("memory_gb", 1e-6), ("prefix_gb", 0)):
        if values[name].value is not None:
            check_number(name, values[name].value, lowest, 1e6)
    return setup


def load_target(values: flags.FlagValues, setup: Setup) -> tuple[Model, Setup]:
    """The target with the template of `--chat_template`, and a setup that stops at its turns."""
    if (path := values["chat_template"].value) is None:
        return setup.load_target(), setup
    if not (template := read_given("chat template", path)).strip():
        raise SpecdecError(f"{path} is empty. --chat_template takes a Jinja template.")
    target = setup.load_target()
    if not isinstance(tokenizer := target.info.tokenizer, Tokenizer):
        raise SpecdecError(f"--chat_template needs a tokenizer, which {target.info.name} lacks.")
    tokenizer.set_template(template)
    end = tokenizer.turn_end
    if setup.eos_ids is None and end is not None and end not in target.info.eos_ids:
        setup = dataclasses.replace(setup, eos_ids=(*target.info.eos_ids, end))
    return target, setup


def load(
    values: flags.FlagValues, setup: Setup, target: Model
) -> tuple[Engine, dict[str, Any], bool]:
    """The engine, the options of its requests, and whether its answers are the target's own."""
    # The CPU kernels skip idle rows, so `auto` gets one row's slots there. XLA runs every row.
    running = dataclasses.replace(setup, batch_size=1) if target.skips_dead_tokens else setup
    settings = running.options(target, setup.load_drafts(target=target))
    shown = DEFAULT_TOKENS if setup.max_new_tokens == UNLIMITED else setup.max_new_tokens
    options.note_settings(dataclasses.replace(setup, max_new_tokens=shown), settings)
    target, verifier = settings.pop("target", target), settings.pop("verifier")
    inputs.stop_strings(target, setup.stop)
    if setup.chat_options:  # Refused now, and not in every request.
        setup.encode(target, "Hi")
    padded_eos_ids(target, setup.eos_ids or ())
    if not (exact := target.exact and verifier.exact):
        options.note("LOSSY: the answers are not the target's own output.")
    engine = Engine(
        target,
        drafter=settings.pop("drafter"),
        verifier=verifier,
        batch_size=setup.batch_size,
        capacity=values["capacity"].value,
        memory_bytes=_bytes(values["memory_gb"].value),
        prefix_bytes=_bytes(values["prefix_gb"].value),
    )
    options.note(engine.describe())
    del settings["batch_size"], settings["chat"]
    return engine, settings, exact


def _bytes(gigabytes: float | None) -> int | None:
    return None if gigabytes is None else int(gigabytes * 2**30)
