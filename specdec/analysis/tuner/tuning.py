"""Searches set-ups by simulation, and times the best of them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from specdec import ops
from specdec.analysis.bench import tables
from specdec.analysis.bench.benchmarking import benchmark
from specdec.analysis.bench.figures import PLAIN
from specdec.analysis.bench.report import Report
from specdec.analysis.bench.runs import Progress
from specdec.analysis.bench.workload import Workload
from specdec.analysis.tuner.head_surveys import survey_head
from specdec.analysis.tuner.search import Space, evolve
from specdec.analysis.tuner.simulation import Candidate
from specdec.analysis.tuner.surveys import Survey, survey
from specdec.checkpoints.loading import load
from specdec.contracts import Model
from specdec.errors import SpecdecError, check_integer, check_type
from specdec.methods.head_methods import Loader
from specdec.methods.setups import Setup
from specdec.models.heads import Heads

PROMPTS = 6


@dataclasses.dataclass(frozen=True)
class Tuning(tables.Printable):
    """What `tune` found. `print` it to read it.

    Attributes:
        finalists: The set-ups that were timed, by their names in `report`.
        predicted: The simulated speed-ups of those that came from the search.
        evaluated: How many set-ups were simulated.
    """

    finalists: dict[str, Setup]
    predicted: dict[str, float]
    evaluated: int
    report: Report

    @property
    def best(self) -> Setup:
        """The one that was fastest when timed."""
        return self.finalists[self._ranking[0]]

    @property
    def _ranking(self) -> list[str]:
        return sorted(self.finalists, key=lambda name: -self.report.overall[name].speedup.value)

    def _blocks(self) -> tuple[tables.Table | str, ...]:
        rows = []
        for name in self._ranking:
            figures, predicted = self.report.overall[name], self.predicted.get(name)
            simulated = "" if predicted is None else f"{predicted:.2f}"
            matched = f"{figures.matched}/{figures.answers}"
            rows.append([name, simulated, f"{figures.speedup:.2f}", matched])
        return (
            f"Simulated {self.evaluated} set-ups, and timed these. The first is the fastest.",
            tables.table(["set-up", "simulated", "measured", "matched"], rows),
        )


def tune(
    setup: Setup,
    space: Space,
    prompts: Any,
    *,
    evaluations: int = 600,
    finalists: int = 3,
    loader: Callable[..., Model] = load,
    progress: Progress = lambda *_: None,
) -> Tuning:
    """Finds the fastest exact method for `setup`'s target, sampling and batch size.

    Args:
        setup: The conditions, with no method's options and no drafts.
        space: What may be chosen.
        prompts: A `Workload`, or what one takes, of which six are then sampled.
        evaluations: The most set-ups to simulate.
        finalists: How many of them to time. `auto` and plain decoding are timed too.
        loader: Makes a model from its name, as `specdec.load` does.
        progress: As in `benchmark`.
    """
    check_type("setup", setup, Setup, "a Setup")
    check_type("space", space, Space, "a Space")
    for name, function in (("loader", loader), ("progress", progress)):
        check_type(name, function, Callable, "a function")
    check_integer("evaluations", evaluations, 1)
    check_integer("finalists", finalists, 1, 16)
    if setup.draft or setup.verifier != "match":
        raise SpecdecError("Name the drafts in the Space, and leave the verifier as it is.")
    plain = dataclasses.replace(setup, method=PLAIN)
    workload = prompts if isinstance(prompts, Workload) else Workload(prompts, limit=PROMPTS)
    loader = Loader(loader)
    target = plain.load_target(loader)
    loaded = _forms(plain, space, loader)
    heads = {form: draft for form, draft in loaded.items() if isinstance(draft, Heads)}
    models = tuple(name for name in space.drafts if (name, space.quantize[0]) not in heads)
    scores: dict[Candidate, float] = {}
    if models or not heads:
        space = dataclasses.replace(space, drafts=models)
        simulator = explore(plain, space, workload, loader, progress).simulator
        progress("Searching", 0, 1)
        scores = evolve(
            space, lambda c: simulator.predict(c).speedup.value, evaluations, setup.seed or 0
        )
    for form, head in heads.items():
        found = survey_head(target, head, workload, progress=progress, **conditions(plain, target))
        for length in filter(lambda length: length < len(found.drafting), space.lengths):
            scores[Candidate((form,), (length,))] = found.predict(length).speedup.value

    # The best of each kind, since near copies of one set-up would share its error.
    kinds: dict[Any, Candidate] = {}
    for each in sorted(scores, key=scores.__getitem__, reverse=True):
        if each.lengths:
            kinds.setdefault((each.drafts, bool(each.nodes), each.lookup), each)
    chosen = list(kinds.values())[:finalists]
    setups = {spell(each): dataclasses.replace(plain, **_fields(each)) for each in chosen}
    last = chosen[0].drafts[-1:] if chosen else ()
    if space.nodes and last and last[0] in heads:
        # A head's trees are not simulated, so the one next in size to its best chain is timed.
        (length,) = chosen[0].lengths
        nodes = min((size for size in space.nodes if size > length), default=max(space.nodes))
        tree = Candidate(last, (min(length, nodes),), nodes)
        setups[spell(tree)] = dataclasses.replace(plain, **_fields(tree))
    automatic: dict[str, Any] = _fields(Candidate(last)) | {"method": "auto"}
    setups[_spelled(automatic)] = dataclasses.replace(plain, **automatic)

    drafters = {
        name: each.options(target, each.load_drafts(loader, target))["drafter"]
        for name, each in setups.items()
    }
    report = benchmark(target, drafters, workload, progress=progress, **conditions(plain, target))
    predicted = {spell(each): scores[each] for each in chosen}
    return Tuning({PLAIN: plain, **setups}, predicted, len(scores), report)


def default_quantize() -> tuple[str, ...]:
    """Outside the native kernels, quantized weights are no faster."""
    return Space.quantize if ops.native_available() else ("none",)


def conditions(setup: Setup, target: Model | None = None) -> dict[str, Any]:
    """The arguments of `benchmark` and `estimate` that a set-up decides."""
    same = ("max_new_tokens", "stop", "chat", "batch_size")
    settings = {name: getattr(setup, name) for name in same} | setup.text_options()
    return settings | {"sampling": setup.make_sampling(target), "seed": setup.seed or 0}


def explore(
    setup: Setup,
    space: Space,
    workload: Workload,
    loader: Callable[..., Model] = load,
    progress: Progress = lambda *_: None,
) -> Survey:
    """Records traces and prices for every form of every draft in `space`."""
    drafts, target = _forms(setup, space, loader), setup.load_target(loader)
    return survey(target, drafts, workload, progress=progress, **conditions(setup, target))


def _forms(setup: Setup, space: Space, loader: Callable[..., Model]) -> dict[tuple[str, str], Any]:
    """Each draft model or head, in each quantization."""
    forms = [(name, kind) for name in space.drafts for kind in space.quantize]
    setups = {form: dataclasses.replace(setup, **_fields(Candidate((form,)))) for form in forms}
    return {form: each.load_drafts(loader)[0] for form, each in setups.items()}


def spell(candidate: Candidate) -> str:
    """The set-up as `bench --methods` takes it."""
    return _spelled(_fields(candidate))


def _spelled(fields: dict[str, Any]) -> str:
    options = (
        f"{key}={'+'.join(map(str, value)) if isinstance(value, tuple) else str(value).lower()}"
        for key, value in fields.items()
        if value and key != "method"
    )
    return ":".join([fields["method"], *options])


def _fields(candidate: Candidate) -> dict[str, Any]:
    drafts = candidate.drafts
    chained = "chain" if len(drafts) > 1 else "tree" if candidate.nodes else "draft"
    return {
        "method": chained if drafts else "lookup" if candidate.lengths else PLAIN,
        "length": candidate.lengths,
        "nodes": candidate.nodes,
        "rule": "confidence" if candidate.confidence else None,
        "confidence": candidate.confidence,
        "lookup": candidate.lookup,
        "draft_quantize": tuple(kind for _, kind in drafts),
        "draft": tuple(name for name, _ in drafts),
    }
