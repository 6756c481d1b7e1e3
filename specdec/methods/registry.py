"""The methods that have a name on the command line, and the options that each takes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specdec import drafters, early_exit, verifiers
from specdec.contracts import Drafter, Model, Verifier
from specdec.drafters import lengths
from specdec.errors import SpecdecError
from specdec.io.loading import load
from specdec.methods import exit_methods


@dataclasses.dataclass(frozen=True)
class Parts:
    """What a method is built from. `options` holds only those that were set."""

    target: Model
    drafts: Sequence[Model]
    """Largest first."""
    batch_size: int
    options: Mapping[str, Any]
    generating: Mapping[str, Any]
    """The arguments of `generate` that all methods share."""

    def given(self, **names: str) -> dict[str, Any]:
        """Keyword arguments: `given(block="length")` passes `length`, if set, as `block`."""
        options = dict(self.options)
        if "length" in options:
            options["length"] = options["length"][0]
        return {name: options[option] for name, option in names.items() if option in options}

    def length_rule(self) -> dict[str, Any]:
        """The `rule` argument, and more room by default for a rule that can stop early."""
        name = self.options.get("rule", "fixed")
        rule = RULES[name](self)
        return {"rule": rule} | ({} if name == "fixed" else {"length": 12})


@dataclasses.dataclass(frozen=True)
class Method:
    build: Callable[[Parts], Drafter]
    options: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    drafts: range = range(1)
    """How many draft models it takes."""
    copies_target: bool = False
    """Whether `draft_quantize` makes the target's quantized copy its draft."""
    check: Callable[[Mapping[str, Any]], None] = lambda options: None
    """Refuses options that do not go together, before any model is loaded."""
    target: Callable[[Parts], Model] | None = None
    """Makes the lossy model that takes the target's place."""


def _chain(parts: Parts) -> Drafter:
    """Each draft is drafted for by the next. The rule applies to the first."""
    sizes = parts.options.get("length", ())
    inner: Drafter | None = drafters.Lookup() if parts.options.get("lookup") else None
    for level, model in reversed(list(enumerate(parts.drafts))):
        settings = parts.length_rule() if level == 0 else {}
        if sizes:
            settings["length"] = sizes[min(level, len(sizes) - 1)]
        inner = drafters.DraftModel(model, drafter=inner, **settings)
    assert inner is not None
    return inner


def _tree(parts: Parts) -> Drafter:
    settings = parts.length_rule() | parts.given(length="length", nodes="nodes")
    return drafters.DraftTree(parts.drafts[0], **settings)


def _corpus(parts: Parts) -> Drafter:
    index = drafters.CorpusIndex.load(parts.options["index"])
    return drafters.Corpus(index, **parts.given(length="length"))


def _with_heads(kind: Callable[..., Drafter]) -> Method:
    def build(parts: Parts) -> Drafter:
        return kind(load(parts.options["heads"]), **parts.given(length="length", nodes="nodes"))

    return Method(build, ("length", "nodes", "heads"), required=("heads",))


def _costs(parts: Parts) -> drafters.Costs:
    return drafters.Costs.measure(parts.target, parts.drafts[0], batch_size=parts.batch_size)


RULES: dict[str, Callable[[Parts], lengths.Fixed]] = {
    "fixed": lambda parts: lengths.Fixed(),
    "heuristic": lambda parts: lengths.Heuristic(),
    "confidence": lambda parts: lengths.Confidence(**parts.given(threshold="confidence")),
    "cost": lambda parts: lengths.CostAware(_costs(parts)),
}

_DRAFTING = ("length", "rule", "confidence", "translate")

METHODS: dict[str, Method] = {
    "auto": Method(
        lambda parts: drafters.auto(parts.target, *parts.drafts, batch_size=parts.batch_size),
        ("translate",),
        drafts=range(2),
    ),
    "plain": Method(lambda parts: drafters.Plain()),
    "draft": Method(_chain, (*_DRAFTING, "lookup"), drafts=range(1, 2)),
    "chain": Method(_chain, (*_DRAFTING, "lookup"), drafts=range(2, 9)),
    "tree": Method(_tree, (*_DRAFTING, "nodes"), drafts=range(1, 2)),
    "lookup": Method(lambda parts: drafters.Lookup(**parts.given(length="length")), ("length",)),
    "jacobi": Method(lambda parts: drafters.Jacobi(**parts.given(block="length")), ("length",)),
    "lookahead": Method(
        lambda parts: drafters.Lookahead(**parts.given(ngram="length")), ("length",)
    ),
    "recycling": Method(
        lambda parts: drafters.Recycling(**parts.given(length="length", nodes="nodes")),
        ("length", "nodes"),
    ),
    "medusa": _with_heads(drafters.Medusa),
    "eagle": _with_heads(drafters.Eagle),
    "corpus": Method(_corpus, ("length", "index"), required=("index",)),
    "self": Method(
        exit_methods.self_drafter,
        (*exit_methods.EXITING, "exit_decay", "skip", "length", "rule", "confidence"),
        copies_target=True,
        check=exit_methods.check_self,
    ),
    "confirm": Method(
        lambda parts: drafters.Plain(),
        (*exit_methods.EXITING, *exit_methods.CALIBRATING),
        drafts=range(1, 2),
        check=exit_methods.check_confirm,
        target=exit_methods.confirming_target,
    ),
    "calm": Method(
        lambda parts: drafters.Plain(),
        (*exit_methods.EXITING, *exit_methods.CALIBRATING, "exit_decay"),
        check=exit_methods.check_calm,
        target=exit_methods.calm_target,
    ),
}

VERIFIERS: dict[str, Callable[..., Verifier]] = {
    "match": verifiers.Match,
    "match_greedy": verifiers.MatchGreedy,
    "rejection": verifiers.Rejection,
    "block": verifiers.Block,
    "lenient": verifiers.Lenient,
    "threshold": verifiers.Threshold,
}


def look_up(kind: str, table: Mapping[str, Any], name: object) -> Any:
    if not isinstance(name, str) or name not in table:
        raise SpecdecError(f"There is no {kind} {name!r:.40}. Choose from {', '.join(table)}.")
    return table[name]


def describe_method(options: Mapping[str, Any]) -> str:
    """What `Setup.options` has built."""
    return (
        f"LOSSY {describe(options['target'])}"
        if "target" in options
        else describe(options["drafter"])
    )


def describe(part: Any) -> str:
    """A plug-in as the call that makes it, with models by name and without arrays."""
    if isinstance(part, Model) and not isinstance(part, early_exit.EarlyExit | early_exit.View):
        return part.info.name
    if isinstance(part, list | tuple):
        return f"[{', '.join(map(describe, part))}]"
    if not dataclasses.is_dataclass(part):
        return repr(part) if isinstance(part, int | float | str) else "..."
    if isinstance(part, drafters.Costs | drafters.CorpusIndex | early_exit.ExitHeads):
        return "..."
    values = ((field.name, getattr(part, field.name)) for field in dataclasses.fields(part))
    shown = ", ".join(f"{name}={describe(value)}" for name, value in values if value is not None)
    return f"{type(part).__name__}({shown})"
