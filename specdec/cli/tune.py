"""specdec tune --target=NAME [--draft=A,B] --prompts=FILE [--out=tuned.json]

Searches for the fastest exact set-up, and writes it as a config for `specdec generate --config`.
"""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from absl import flags

from specdec.analysis import Space
from specdec.analysis.tuner import tuning
from specdec.cli import measuring, options
from specdec.errors import SpecdecError
from specdec.methods.setups import Setup
from specdec.storage.atomic import atomic_write, writing


def define(values: flags.FlagValues) -> None:
    measuring.define(values, max_new_tokens=64, limit=tuning.PROMPTS)
    values["draft"].help = "The heads to try, and the draft models to use or chain, largest first."
    values["draft_quantize"].help = "The forms to try. Default: int8,int4 on the CPU kernels."
    options.define(values, "integer", "evaluations", "The most set-ups to simulate.", 600)
    options.define(values, "integer", "finalists", "How many of them to time.", 3)
    options.define(values, "text", "out", "The config file to write.", "tuned.json")


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    fields = measuring.without_method(options.setup_fields(values))
    drafts = measuring.take_drafts(fields)
    setup, out = Setup(**fields), Path(os.path.expanduser(str(values["out"].value)))
    space = Space(drafts["draft"], drafts["draft_quantize"] or tuning.default_quantize())
    if out.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
        raise SpecdecError(f"Cannot write the file {out}. Choose another --out.")
    if out.exists() and not values["out"].present:
        raise SpecdecError(f"{out} exists. Pass --out={out} to replace it, or name another file.")
    workload = measuring.workload(values)
    effort: dict[str, Any] = {name: values[name].value for name in ("evaluations", "finalists")}
    with measuring.progress() as progress:
        found = tuning.tune(setup, space, workload, progress=progress, **effort)
    # These two belonged to the measurement, not to the set-up.
    best = dataclasses.replace(found.best, seed=None, max_new_tokens=Setup.max_new_tokens)
    try:
        _write(out, best.to_json())
    finally:
        print(found)
    options.note(f"Wrote {out}. Use it with: specdec generate --config={out} --prompt=TEXT")


def _write(out: Path, config: str) -> None:
    is_device = out.exists() and not out.is_file()
    with (
        writing(out, f"and save this there: {json.dumps(json.loads(config))}"),
        contextlib.nullcontext(out) if is_device else atomic_write(out.resolve()) as path,
    ):
        path.write_text(config, encoding="utf-8")
