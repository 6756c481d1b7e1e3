"""specdec bench --target=NAME [--draft=NAME] --prompts=FILE [--methods=auto,draft,lookup]

Benchmarks methods against plain decoding, and says whether they pay. A method is a name or
module:Class, with any options (draft:length=3:draft_quantize=int4, chain:length=4+2), or a config
file (tuned.json). NAME= before it names its row. Several values of --temperature, --batch_size or
--concurrency make a sweep, with one table. After an interruption, the same command goes on where
it ended.
"""

import dataclasses
import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

from absl import flags

from specdec.analysis import Contestant, Report, Sweep, benchmark, save_report
from specdec.analysis.bench import folder
from specdec.analysis.bench.benchmarking import default_limit, weights_of
from specdec.analysis.bench.figures import PLAIN
from specdec.analysis.bench.workload import check_prompts
from specdec.analysis.tuner.tuning import conditions
from specdec.checkpoints.loading import load
from specdec.cli import measuring, options
from specdec.contracts import Model
from specdec.drafters import Memory, auto
from specdec.errors import SpecdecError, check_integer
from specdec.methods import plugins, registry
from specdec.methods.config_files import read_config
from specdec.methods.head_methods import Loader
from specdec.methods.setups import FIELDS, METHOD_FIELDS, SPEC_FIELDS, Setup, expanded
from specdec.storage.environment import environment

_SWEPT = {"temperature": float, "batch_size": int, "concurrency": int}
_FILTERS = ("top_k", "top_p", "min_p")


@dataclasses.dataclass(frozen=True)
class _Point:
    """One setting of a sweep. `rows` has its `batch_size` or its `concurrency`."""

    baseline: Setup
    setups: dict[str, Setup]
    rows: dict[str, int]

    @property
    def identities(self) -> dict[str, Any]:
        return {name: _identity(setup) for name, setup in self.setups.items()}


def define(values: flags.FlagValues) -> None:
    measuring.define(values, max_new_tokens=None, without=list(_SWEPT))
    values["max_new_tokens"].help += " Default: 128, or 1,024 with reference answers."
    options.define(values, "list", "methods", "Default: auto, lookup and, with a draft, draft.")
    options.define(values, "texts", "sweep", "A method with lists: draft:length=2,4. May repeat.")
    options.define(values, "list", "temperature", "One or several. 0 is greedy, and the default.")
    options.define(values, "list", "batch_size", "Prompts decoded together: one size or several.")
    options.define(values, "list", "concurrency", "The same, but rows are refilled as they end.")
    options.define(values, "integer", "turns", "Play this many turns of each. Default: all.")
    options.define(values, "switch", "cold", "Drafters forget all between prompts.", False)
    options.define(values, "switch", "shares", "Clock drafting and verifying in real rounds.", True)
    options.define(values, "text", "out", "A folder. Default: one in results/, named by the run.")
    options.define(values, "switch", "overwrite", "Delete its results, and start again.", False)


def main(values: flags.FlagValues, arguments: list[str]) -> None:
    fields = options.setup_fields(values, without=_SWEPT)
    workload = measuring.workload(values, values["turns"].value)
    if (limit := fields["max_new_tokens"]) is None:
        fields["max_new_tokens"] = default_limit(workload)
    points, out = _points(fields, values), os.path.expanduser(values["out"].value or "")
    cold, overwrite = (bool(values[name].value) for name in ("cold", "overwrite"))
    is_sweep = len(points) > 1

    def place(point: _Point) -> Path:
        temperature = point.baseline.temperature
        return folder.of_point(out, temperature, point.rows) if is_sweep else Path(out)

    if out and not overwrite:
        folder.check_kind(out, is_sweep)
        for point in points:
            known = {"methods": point.identities, "prompts": workload.identity}
            folder.check_unchanged(place(point), known | ({"cold": True} if cold else {}))

    loader, reports = Loader(load), list[Report]()
    for point in points:
        baseline = point.baseline
        target, contestants = baseline.load_target(loader), _contestants(point, loader)
        if not reports:
            out = out or _default_folder(
                point, workload.digest, cold, target, contestants, is_sweep
            )
            if overwrite:  # Not before it is known that the new run can start.
                check_prompts(target, workload, baseline.chat, baseline.make_chat_options())
                folder.clear(out)
        options.note(f"Results, tables and plots go to {place(point)}.")
        settings: dict[str, Any] = conditions(baseline, target) | {"batch_size": 1} | point.rows
        settings |= {"max_new_tokens": limit, "cold": cold, "shares": values["shares"].value}
        with measuring.progress() as progress:
            settings |= {"out": place(point), "progress": progress}
            reports.append(benchmark(target, contestants, workload, **settings))
    if is_sweep:
        save_report(Sweep(reports), out)
    print(Sweep(reports) if is_sweep else reports[0])
    options.note(f"The whole report, with plots and answers: {Path(out, 'report.html')}")


def _points(fields: dict[str, Any], values: flags.FlagValues) -> list[_Point]:
    """Every combination of the swept flags. All are checked before anything is measured."""
    swept = {name: _numbers(name, values[name].value) for name in _SWEPT if values[name].present}
    if swept.keys() >= {"batch_size", "concurrency"}:
        raise SpecdecError("Give --batch_size or --concurrency, not both.")
    kind = "concurrency" if "concurrency" in swept else "batch_size"
    temperatures = swept.get("temperature", [fields.get("temperature")])
    specs = values["methods"].value
    if values["sweep"].value:
        specs = [*(specs or ()), *(x for spec in values["sweep"].value for x in _variants(spec))]
    points = []
    for level, size in itertools.product(temperatures, swept.get(kind, [fields.get(kind)])):
        own = fields | {"temperature": level, "batch_size": size}
        if level == 0 and any(temperatures):  # The filters are meant for the other temperatures.
            own |= dict.fromkeys(_FILTERS)
        baseline, setups = _setups(own, specs)
        points.append(_Point(baseline, setups, {kind: baseline.batch_size}))
    return points


def _numbers(name: str, texts: Any) -> list[Any]:
    try:
        numbers = [*dict.fromkeys(_SWEPT[name](text) for text in texts or [""])]
    except ValueError:
        kind = "numbers" if name == "temperature" else "whole numbers"
        raise SpecdecError(f"--{name} takes {kind}, not {','.join(texts)!r:.60}.") from None
    if name == "concurrency":
        check_integer(name, min(numbers), 1)
    return numbers


def _variants(spec: str) -> list[str]:
    """A spec for each combination of the values that `field=a,b` lists."""
    parts = (part.partition("=") for part in spec.split(":"))
    choices = [[f"{key}{sign}{x.strip()}" for x in texts.split(",")] for key, sign, texts in parts]
    if all(len(each) == 1 for each in choices):
        raise SpecdecError(f"--sweep={spec} lists no values. Write it like draft:length=2,4,6.")
    return [":".join(each) for each in itertools.product(*choices)]


def _contestants(point: _Point, loader: Loader) -> dict[str, Contestant]:
    contestants = {}
    for name, setup in point.setups.items():
        own = setup.load_target(loader)
        parts = setup.options(own, drafts := setup.load_drafts(loader, own))
        own = parts.get("target", own)
        # What `auto` keeps of its drafts depends on timings.
        given = [*drafts, Memory.load(setup.memory, own).start] if setup.memory else drafts
        weights = given if registry.find_method(setup.method).origin is auto else None
        contestants[name] = Contestant(
            parts["drafter"], parts["verifier"], own, _identity(setup), weights
        )
        options.note(f"Method {name}: {registry.describe_method(parts)}")
    return contestants


def _default_folder(
    first: _Point,
    prompts: str,
    cold: bool,
    target: Model,
    contestants: dict[str, Contestant],
    is_sweep: bool,
) -> str:
    """A sweep is named after its first setting, so that more values can be added to it."""
    run = [first.baseline.changed(), first.identities, prompts, environment()]
    run += ["cold"] * cold + ["concurrency"] * ("concurrency" in first.rows)
    digest = hashlib.sha256(json.dumps([*run, weights_of(target, contestants)]).encode())
    return f"results/{'sweep' if is_sweep else 'bench'}-{digest.hexdigest()[:8]}"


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
