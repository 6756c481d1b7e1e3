"""specdec bench --target=NAME [--draft=NAME] --prompts=FILE [--methods=auto,draft,lookup]

Benchmarks methods against plain decoding, and says whether they pay. A method is a name or
module:Class, with any options (draft:length=3:draft_quantize=int4, chain:length=4+2), or a config
file (tuned.json). NAME= before it names its row. After an interruption, the same command goes on
where it ended.
"""

import dataclasses
import hashlib
import json
import os
from typing import Any

from absl import flags

from specdec.analysis import Contestant, benchmark
from specdec.analysis.bench.benchmarking import default_limit, weights_of
from specdec.analysis.bench.figures import PLAIN
from specdec.analysis.tuner.tuning import conditions
from specdec.checkpoints.loading import load
from specdec.cli import measuring, options
from specdec.drafters import Memory, auto
from specdec.errors import SpecdecError
from specdec.methods import plugins, registry
from specdec.methods.config_files import read_config
from specdec.methods.head_methods import Loader
from specdec.methods.setups import FIELDS, METHOD_FIELDS, SPEC_FIELDS, Setup, expanded
from specdec.storage.environment import environment


def define(values: flags.FlagValues) -> None:
    measuring.define(values, max_new_tokens=None)
    values["max_new_tokens"].help += " Default: 128, or 1,024 with reference answers."
    options.define(values, "list", "methods", "Default: auto, lookup and, with a draft, draft.")
    options.define(values, "integer", "turns", "Play this many turns of each. Default: all.")
    options.define(values, "switch", "cold", "Drafters forget all between prompts.", False)
    options.define(values, "text", "out", "A folder. Default: one in results/, named by the run.")


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    fields = options.setup_fields(values)
    workload = measuring.workload(values, values["turns"].value)
    if (limit := fields["max_new_tokens"]) is None:
        fields["max_new_tokens"] = default_limit(workload)
    baseline, setups = _setups(fields, values["methods"].value)
    identities = {name: _identity(setup) for name, setup in setups.items()}

    loader = Loader(load)
    target, contestants = baseline.load_target(loader), {}
    for name, setup in setups.items():
        own = setup.load_target(loader)
        parts = setup.options(own, drafts := setup.load_drafts(loader, own))
        own = parts.get("target", own)
        # What `auto` keeps of its drafts depends on timings.
        given = [*drafts, Memory.load(setup.memory, own).start] if setup.memory else drafts
        weights = given if registry.find_method(setup.method).origin is auto else None
        contestants[name] = Contestant(
            parts["drafter"], parts["verifier"], own, identities[name], weights
        )
        options.note(f"Method {name}: {registry.describe_method(parts)}")
    cold = bool(values["cold"].value)
    if not (folder := values["out"].value):
        run = [baseline.changed(), identities, workload.digest, environment()]
        run += ["cold"] * cold
        digest = hashlib.sha256(json.dumps([*run, weights_of(target, contestants)]).encode())
        folder = f"results/bench-{digest.hexdigest()[:8]}"
    options.note(f"Results, tables and plots go to {folder}.")
    with measuring.progress() as progress:
        settings: dict[str, Any] = conditions(baseline, target)
        settings |= {"max_new_tokens": limit, "cold": cold}
        report = benchmark(target, contestants, workload, out=folder, progress=progress, **settings)
    print(report)


def _identity(setup: Setup) -> dict[str, Any]:
    """A user's plug-in that was edited is another method, so its stored results do not count."""
    builds = registry.find_method(setup.method).origin, registry.find_verifier(setup.verifier)
    digests = [digest for build in builds if (digest := plugins.code_digest(build))]
    return ({"plug-in code": digests} if digests else {}) | setup.changed()


def _setups(fields: dict[str, Any], specs: list[str] | None) -> tuple[Setup, dict[str, Setup]]:
    """Plain decoding, and each method under the same conditions."""
    configured = {key: fields.pop(key) for key in METHOD_FIELDS if key in fields}
    offered = measuring.take_drafts(fields)
    baseline = Setup(**fields, method=PLAIN)
    if configured and specs is not None:
        raise SpecdecError("--config chooses a method too. Name that file in --methods instead.")
    if configured:
        wanted = {str(configured.get("method", "auto")): configured}
    else:
        default = ["auto", "lookup", *(["draft"] if offered["draft"] else [])]
        wanted = _rows([spec for spec in specs or default if spec != PLAIN])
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
    own = expanded(own)
    if "draft" not in own:
        # A method that takes fewer drafts than were named gets the smallest.
        most = registry.find_method(own["method"]).drafts[-1]
        own = {key: names[-most:] if most else () for key, names in offered.items()} | own
    setup = dataclasses.replace(baseline, **own)
    for key in FIELDS:
        if key not in ("method", *SPEC_FIELDS) and getattr(setup, key) != getattr(baseline, key):
            raise SpecdecError(
                f"It sets {key} to {getattr(setup, key)!r}, but all methods must share the "
                f"run's {getattr(baseline, key)!r}. Pass the same value as --{key}."
            )
    return setup


def _rows(specs: list[str]) -> dict[str, dict[str, Any]]:
    """The fields of each row, by the name before its `=`, or else by its spec."""
    rows: dict[str, dict[str, Any]] = {}
    for row in specs:
        name, _, spec = row.partition("=")
        if not (name and spec) or ":" in name or os.path.exists(row):
            name = spec = row
        fields = read_config(spec) if spec.endswith((".json", ".py")) else {"method": spec}
        if rows.setdefault(name, fields) != fields:
            raise SpecdecError(f"Two methods are named {name}. Give each its own name.")
    return rows
