"""The drafters, verifiers and objectives that have a name, and the options that each takes."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from specdec import drafters, early_exit, verifiers
from specdec.contracts import Drafter, Model, Verifier
from specdec.errors import SpecdecError
from specdec.methods import exit_methods, plugins
from specdec.methods.head_methods import or_head
from specdec.methods.parts import FILES, Parts
from specdec.models.heads import DraftHead


@dataclasses.dataclass(frozen=True)
class Method:
    """A named way to build a drafter. `method_of` derives one from a class or a function."""

    build: Callable[[Parts], Drafter]
    options: tuple[str, ...] = ()
    """The fields of `Setup` that apply to it."""
    required: tuple[str, ...] = ()
    drafts: range = range(1)
    """How many draft models it takes."""
    copies_target: bool = False
    """Whether `draft_quantize` makes the target's quantized copy its draft."""
    check: Callable[[Mapping[str, Any]], None] = lambda options: None
    """Refuses options that do not go together, before any model is loaded."""
    target: Callable[[Parts], Model] | None = None
    """Makes the lossy model that takes the target's place."""
    flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The drafter's fields that one of `options` sets, each with that option."""
    fields: plugins.Fields = dataclasses.field(default_factory=dict)
    """Its other fields, which a spec sets."""
    origin: plugins.Build | None = None
    """The class or function that it was derived from."""


def method_of(make: plugins.Build, length: str = "length", **changes: Any) -> Method:
    """Reads a method's options from the parameters of `make`. `--length` sets `length`."""
    fields, required = plugins.parameters(make)
    # A parameter that is declared a scalar, like `heads: int`, gets nothing that was loaded.
    loadable = ("target", "model", "draft", "rule", *FILES)
    loaded = {name for name in loadable if name in fields and fields[name] <= plugins.ANY}
    loaded |= fields.keys() & {"batch_size"}
    if not loaded & {"model", "draft"}:
        loaded.discard("rule")  # --rule applies to a draft model.
    sizes = {length: "length", "nodes": "nodes"}
    flags = {name: flag for name, flag in sizes.items() if fields.get(name, set()) & {"int", "Any"}}
    drafts = loaded & {"model", "draft"}

    def build(parts: Parts) -> Drafter:
        wanted = {k: value for k, value in parts.loaded().items() if k in loaded or k in flags}
        return plugins.make(Drafter, make, **wanted | parts.given(**flags) | parts.settings)

    options = [*flags.values(), *loaded & FILES.keys()]
    if drafts:
        options += ["translate", *(("rule", "confidence") if "rule" in loaded else ())]
    needed = tuple(flags.get(name, name) for name in required - (loaded - set(options)))
    count = range(bool(drafts & required), bool(drafts) + 1)
    others = {k: types for k, types in fields.items() if k not in loaded and k not in flags}
    method = Method(build, tuple(options), needed, count, flags=flags, fields=others, origin=make)
    return dataclasses.replace(method, **changes)


def _chain(parts: Parts) -> Drafter:
    """Each draft model is drafted for by the next. The rule applies to the first."""
    sizes = parts.options.get("length", ())
    inner: Drafter | None = drafters.Lookup() if parts.options.get("lookup") else None
    for level, model in reversed(list(enumerate(parts.drafts))):
        settings = parts.length_rule() if level == 0 else {}
        if sizes:
            settings["length"] = sizes[min(level, len(sizes) - 1)]
        inner = drafters.DraftModel(model, drafter=inner, **settings | parts.settings)
    assert inner is not None
    return inner


def _memory(
    memory: drafters.Memory | None = None,
    nodes: int = drafters.Memory.nodes,
    length: int = drafters.Memory.length,
    size: int = drafters.Memory.size,
) -> Drafter:
    return dataclasses.replace(memory or drafters.Memory(), nodes=nodes, length=length, size=size)


_CHAINING = ("length", "rule", "confidence", "translate", "lookup")
_TREE = method_of(drafters.DraftTree)

METHODS: dict[str, Method] = {
    "auto": method_of(drafters.auto),
    "plain": method_of(drafters.Plain),
    "draft": method_of(drafters.DraftModel, build=or_head(_chain, branching=1), options=_CHAINING),
    "chain": method_of(
        drafters.DraftModel, build=or_head(_chain), options=_CHAINING, drafts=range(2, 9)
    ),
    "tree": dataclasses.replace(_TREE, build=or_head(_TREE.build)),
    "memory": method_of(_memory),
    "jacobi": method_of(drafters.Jacobi, length="block"),
    "lookahead": method_of(drafters.Lookahead, length="ngram"),
    "self": Method(
        exit_methods.self_drafter,
        (*exit_methods.EXITING, "exit_decay", "skip", "length", "rule", "confidence"),
        copies_target=True,
        check=exit_methods.check_self,
    ),
    "confirm": method_of(
        drafters.Plain,
        options=(*exit_methods.EXITING, *exit_methods.CALIBRATING),
        drafts=range(1, 2),
        check=functools.partial(exit_methods.check_policy, exit_methods.CONFIRMING),
        target=exit_methods.confirming_target,
    ),
    "calm": method_of(
        drafters.Plain,
        options=(*exit_methods.EXITING, *exit_methods.CALIBRATING, "exit_decay"),
        check=functools.partial(exit_methods.check_policy, exit_methods.DECIDING),
        target=exit_methods.calm_target,
    ),
}
# Every other listed drafter is a method too. These have names above, or take code as an argument.
_UNNAMED = ("draft_model", "draft_tree", "draft_block", "function", "merge", "fallback", *METHODS)
METHODS |= {
    name: method_of(kind)
    for name, kind in plugins.listed(drafters, Drafter).items()
    if name not in _UNNAMED
}

VERIFIERS: dict[str, Callable[..., Verifier]] = plugins.listed(verifiers, Verifier)
OBJECTIVES: dict[str, plugins.Build] = {}
"""`training.recipes` adds the built-in ones, so that decoding never imports the trainer."""

_TABLES: dict[str, dict] = {"drafter": METHODS, "verifier": VERIFIERS, "objective": OBJECTIVES}
_registered: set[tuple[str, str]] = set()


def register_method(name: str, build: Callable[..., Any], *, kind: str = "drafter") -> None:
    """Gives a plug-in a name in flags and config files. Registering a name again replaces it.

    Args:
        name: Letters, digits, `_` and `-`. A built-in name is refused.
        build: A subclass of `Drafter`, `Verifier` or `training.Objective`, or a function that
            returns an instance. A spec sets its scalar parameters, as in `mine:depth=3`. Those of
            a drafter that are named `target`, `model`, `draft`, `heads` or `index` get what the
            flags load.
        kind: What a function returns: "drafter", "verifier" or "objective".
    """
    if isinstance(build, type):
        # By name, since `Objective` is defined in a package that imports this one.
        bases = (base.__name__.lower() for base in reversed(build.__mro__))
        kind = next((base for base in bases if base in _TABLES), "")
    if not callable(build) or kind not in _TABLES:
        raise SpecdecError(
            f"Cannot register {build!r:.60}. Pass a subclass of Drafter, Verifier or Objective, or "
            f"a function and its kind: {', '.join(_TABLES)}."
        )
    if inspect.isabstract(build):
        missing = ", ".join(sorted(vars(build)["__abstractmethods__"]))
        raise SpecdecError(f"Cannot register {build.__name__}, which does not define {missing}.")
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise SpecdecError(f"A name has only letters, digits, _ and -, unlike {name!r:.40}.")
    if name in _TABLES[kind] and (kind, name) not in _registered:
        raise SpecdecError(f"{name} is a built-in {kind}. Choose another name.")
    _TABLES[kind][name] = method_of(build) if kind == "drafter" else build
    _registered.add((kind, name))


def find_method(spec: str) -> Method:
    """The method that a spec names."""
    found = plugins.find("method", METHODS, plugins.split(METHODS, spec)[0], Drafter)
    return found if isinstance(found, Method) else method_of(found)


def find_verifier(spec: str) -> plugins.Build:
    """The class or function that a verifier's spec names."""
    return plugins.find("verifier", VERIFIERS, plugins.split(VERIFIERS, spec)[0], Verifier)


def describe_method(options: Mapping[str, Any]) -> str:
    """What `Setup.options` has built."""
    lossy = options.get("target")
    return describe(options["drafter"]) if lossy is None else f"LOSSY {describe(lossy)}"


def describe(part: Any, *, in_full: bool = False) -> str:
    """A plug-in as the call that makes it, with models by name and without arrays.

    `in_full` adds the fields that `repr` hides. Benchmark files store that form.
    """
    if isinstance(part, Model) and not isinstance(part, early_exit.EarlyExit | early_exit.View):
        return part.info.name
    if isinstance(part, DraftHead) and not in_full:
        return f"{type(part).__name__}(taps={describe(part.taps)})"
    if isinstance(part, list | tuple):
        return f"[{', '.join(describe(item, in_full=in_full) for item in part)}]"
    if isinstance(part, float) and not in_full:
        return repr(float(f"{part:.4g}"))
    if not dataclasses.is_dataclass(part):
        return repr(part) if isinstance(part, int | float | str) else "..."
    if isinstance(part, drafters.Costs | drafters.CorpusIndex | early_exit.ExitHeads):
        return "..."
    values = {f.name: getattr(part, f.name) for f in dataclasses.fields(part) if f.repr or in_full}
    shown = (f"{k}={describe(v, in_full=in_full)}" for k, v in values.items() if v is not None)
    return f"{type(part).__name__}({', '.join(shown)})"
