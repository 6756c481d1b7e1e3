"""specdec bench --target=NAME [--draft=NAME] --prompts=FILE [--methods=auto,draft,lookup]

Races methods against plain decoding, and says whether they pay. A method is a name, a name with
options (draft:length=3:draft_quantize=int4, chain:length=4+2), or a config file (tuned.json).
After an interruption, the same command goes on where it ended.
"""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from absl import flags

from specdec.analysis import Contestant, benchmark
from specdec.analysis.bench import tables
from specdec.analysis.bench.journal import environment
from specdec.analysis.bench.plots import write_plots
from specdec.analysis.bench.report import PLAIN
from specdec.analysis.tuner.tuning import conditions
from specdec.cli import measuring, options
from specdec.errors import SpecdecError
from specdec.io.loading import load
from specdec.methods import registry
from specdec.methods.setups import Setup, read_config

_OWN_FIELDS = (*measuring.METHOD_FIELDS, *measuring.DRAFT_FIELDS, "quantize", "dtype")
_KINDS = {field.name: field.metadata["kind"] for field in dataclasses.fields(Setup)}


def define(values: flags.FlagValues) -> None:
    measuring.define(values, max_new_tokens=128)
    options.define(values, "list", "methods", "Default: auto, lookup and, with a draft, draft.")
    options.define(values, "integer", "turns", "Play this many turns of each. Default: all.")
    options.define(values, "text", "out", "A folder. Default: one in results/, named by the run.")


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    baseline, setups = _setups(options.setup_fields(values), values["methods"].value)
    workload = measuring.workload(values, values["turns"].value)
    identities = {name: setup.changed() for name, setup in setups.items()}
    run = json.dumps([baseline.changed(), identities, workload.digest, environment()])
    folder = Path(
        values["out"].value or f"results/bench-{hashlib.sha256(run.encode()).hexdigest()[:8]}"
    )

    loader = functools.cache(load)
    target, contestants = baseline.load_target(loader), {}
    for name, setup in setups.items():
        own = setup.load_target(loader)
        parts = setup.options(own, setup.load_drafts(loader))
        own = parts.get("target", own)
        contestants[name] = Contestant(parts["drafter"], parts["verifier"], own, identities[name])
        options.note(f"Method {name}: {registry.describe_method(parts)}")
    options.note(f"Results, tables and plots go to {folder}.")
    with measuring.progress() as progress:
        settings = conditions(baseline)
        report = benchmark(target, contestants, workload, out=folder, progress=progress, **settings)
    (folder / "report.txt").write_text(f"{report}\n", encoding="utf-8")
    tables.write_csv(report, folder / "report.csv")
    write_plots(report, folder)
    print(report)


def _setups(fields: dict[str, Any], specs: list[str] | None) -> tuple[Setup, dict[str, Setup]]:
    """Plain decoding, and each method under the same conditions."""
    configured = {key: fields.pop(key) for key in measuring.METHOD_FIELDS if key in fields}
    offered = measuring.take_drafts(fields)
    baseline = Setup(**fields, method=PLAIN)
    if configured and specs is not None:
        raise SpecdecError("--config chooses a method too. Name that file in --methods instead.")
    if configured:
        wanted = {str(configured.get("method", "auto")): configured}
    else:
        default = ["auto", "lookup", *(["draft"] if offered["draft"] else [])]
        wanted = {spec: _parse(spec) for spec in specs or default if spec != PLAIN}
    setups = {}
    for name, own in wanted.items():
        try:
            setups[name] = _setup(baseline, offered, own)
        except SpecdecError as error:
            raise SpecdecError(f"Method {name}: {error}") from None
    if offered["draft"] and not any(setup.draft for setup in setups.values()):
        raise SpecdecError("None of these methods uses --draft. Leave it out, or add draft.")
    return baseline, setups


def _setup(baseline: Setup, offered: dict[str, Any], own: dict[str, Any]) -> Setup:
    own = {"method": "auto"} | own
    if "draft" not in own:
        # A method that takes fewer drafts than were named gets the smallest.
        most = registry.look_up("method", registry.METHODS, own["method"]).drafts[-1]
        own = {key: names[-most:] if most else () for key, names in offered.items()} | own
    setup = dataclasses.replace(baseline, **own)
    for key in _KINDS:
        if key not in _OWN_FIELDS and getattr(setup, key) != getattr(baseline, key):
            raise SpecdecError(
                f"It sets {key} to {getattr(setup, key)!r}, but all methods must share the "
                f"run's {getattr(baseline, key)!r}. Pass the same value as --{key}."
            )
    return setup


def _parse(spec: str) -> dict[str, Any]:
    if spec.endswith((".json", ".py")):
        return read_config(spec)
    method, *settings = spec.split(":")
    fields: dict[str, Any] = {"method": method}
    for setting in settings:
        key, _, text = setting.partition("=")
        if key not in _OWN_FIELDS:
            raise SpecdecError(
                f"Method {spec} has an unknown option, {key!r}. Choose from "
                f"{', '.join(_OWN_FIELDS[1:])}."
            )
        fields[key] = _value(_KINDS[key], text)
    return fields


def _value(kind: str, text: str) -> Any:
    """`Setup` refuses what does not come out with the right type."""
    if kind in ("list", "integers"):
        return [_value("text" if kind == "list" else "integer", item) for item in text.split("+")]
    try:
        return text if kind == "text" else json.loads(text or "true")
    except ValueError:
        return text
