"""A whole set-up as plain values: what flags and config files describe."""

import dataclasses
import json
import os
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from specdec import drafters, ops, verifiers
from specdec.contracts import MOST_SLOTS, Model, Sampling, Verifier
from specdec.decoding.hosts import join_hosts
from specdec.errors import SpecdecError, check_integer, check_number
from specdec.io.loading import load
from specdec.methods import exit_methods, registry
from specdec.models.sharding import parse_mesh
from specdec.runtime import inputs, scheduling

SETUP_VERSION = 1
_LARGEST_FILE = 1 << 20
_QUANTIZATIONS = dict.fromkeys(("none", "int8", "int4"))


def _option(kind: str, description: str, default: Any = None, *, of_method: bool = False) -> Any:
    about = {"kind": kind, "help": description, "of_method": of_method}
    return dataclasses.field(default=default, metadata=about)


@dataclasses.dataclass(frozen=True)
class Setup:
    """Each field is a flag and a key of config files. One that would have no effect is refused."""

    target: str = _option("text", "The model whose output is wanted: a hub name or a folder.")
    revision: str | None = _option("text", "The target's branch, tag or commit on the hub.")
    dtype: str | None = _option("text", "The target's precision: float32 or bfloat16.")
    quantize: str | None = _option("text", "The target's weights: none, int8 or int4.")
    draft: tuple[str, ...] = _option("list", "Draft models, largest first.", ())
    draft_quantize: tuple[str, ...] = _option(
        "list", "none, int8 or int4, for all drafts or each. Default: int8 on the CPU kernels.", ()
    )

    mesh: str | None = _option("text", "Spread over devices, as in data=2,model=4.")
    shard_draft: bool = _option("switch", "Split the drafts too, instead of copying them.", False)
    offload: bool = _option("switch", "For a target that is larger than memory.", False)
    coordinator: str | None = _option(
        "text", "With several hosts: HOST:PORT of the first, or auto."
    )
    processes: int | None = _option("integer", "With a coordinator: the number of hosts.")
    process_id: int | None = _option("integer", "With a coordinator: this host's number, from 0.")

    method: str = _option("text", f"One of {', '.join(registry.METHODS)}.", "auto")
    length: tuple[int, ...] = _option(
        "integers", "The depth of a draft, for each level of a chain.", (), of_method=True
    )
    nodes: int | None = _option("integer", "The size of a tree.", of_method=True)
    rule: str | None = _option(
        "text", f"When drafting stops: {', '.join(registry.RULES)}.", of_method=True
    )
    confidence: float | None = _option("number", "Where rule=confidence stops.", of_method=True)
    lookup: bool = _option("switch", "Lookup drafts for the last draft.", False, of_method=True)
    translate: bool = _option("switch", "The drafts have another tokenizer.", False, of_method=True)
    heads: str | None = _option("text", "A folder that `specdec train` wrote.", of_method=True)
    index: str | None = _option("text", "A file that `specdec index` wrote.", of_method=True)

    exit_layers: tuple[int, ...] = _option(
        "integers", "After how many layers a token may exit.", (), of_method=True
    )
    exit_policy: str | None = _option("text", exit_methods.POLICY_HELP, of_method=True)
    exit_threshold: float | None = _option(
        "number", "The confidence that an exit needs. Default: 0.9.", of_method=True
    )
    exit_decay: float | None = _option(
        "number", "How fast that falls along an answer. CALM has 4.", of_method=True
    )
    exit_queue: int | None = _option(
        "integer", "Tokens that may wait for skipped layers. 0 fills those in.", of_method=True
    )
    tolerance: float | None = _option(
        "number", "Sets the threshold: how far answers may stray, from 0 to 1.", of_method=True
    )
    calibration: str | None = _option("text", "Prompts for the tolerance: a file.", of_method=True)
    skip: tuple[str, ...] = _option(
        "list", "Layers that a self-draft leaves out, as in 9,10,11.mlp.", (), of_method=True
    )

    verifier: str = _option("text", f"One of {', '.join(registry.VERIFIERS)}.", "match")
    lenience: float | None = _option("number", "For the lossy verifier lenient: from 0 to 1.")
    threshold: float | None = _option("number", "For the lossy verifier threshold: a probability.")

    temperature: float = _option("number", "0 is greedy.", 0.0)
    top_k: int = _option("integer", "Keep this many tokens. 0 keeps all.", 0)
    top_p: float = _option("number", "Keep this much probability.", 1.0)
    min_p: float = _option("number", "Keep tokens with this share of the top probability.", 0.0)
    repetition_penalty: float = _option("number", "Above 1, discourages repeats.", 1.0)
    seed: int | None = _option("integer", "By default, a fresh one.")
    max_new_tokens: int = _option(
        "integer", "The limit for each answer.", scheduling.DEFAULT_TOKENS
    )
    stop: tuple[str, ...] = _option("texts", "A string that ends an answer. May repeat.", ())
    chat: bool = _option("switch", "Apply the model's chat template.", True)
    batch_size: int = _option("integer", "Prompts decoded together.", 1)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _typed(field, getattr(self, field.name)))
        if not self.target:
            raise SpecdecError("No target was given. Name one with --target=NAME_OR_FOLDER.")
        self._check_method()
        self._check_drafts()
        self._check_devices()
        self.make_verifier()
        self.make_sampling()
        inputs.seeds_for(self.seed, 1)
        check_integer("max_new_tokens", self.max_new_tokens, 0)
        check_integer("batch_size", self.batch_size, 1)

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}

    def make_sampling(self) -> Sampling:
        return Sampling(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Sampling)})

    def make_verifier(self) -> Verifier:
        settings = []
        for option, verifier in (("lenience", "lenient"), ("threshold", "threshold")):
            if getattr(self, option) is not None:
                if self.verifier != verifier:
                    raise SpecdecError(f"{option} applies only with verifier={verifier}.")
                settings.append(getattr(self, option))
        return registry.look_up("verifier", registry.VERIFIERS, self.verifier)(*settings)

    def load_target(self, loader: Callable[..., Model] = load) -> Model:
        quantize = None if self.quantize == "none" else self.quantize
        if self.coordinator is not None and not jax.distributed.is_initialized():
            join_hosts(self.coordinator, self.processes, self.process_id)
        place = {name: value for name in ("mesh", "offload") if (value := getattr(self, name))}
        return loader(
            self.target, dtype=self.dtype, quantize=quantize, revision=self.revision, **place
        )

    def load_drafts(self, loader: Callable[..., Model] = load) -> list[Model]:
        # Outside the native kernels, the CPU is much slower with quantized weights.
        kinds = self.draft_quantize or ("int8" if ops.native_available() else "none",)
        kinds = kinds * len(self.draft) if len(kinds) == 1 else kinds
        place = {"mesh": self.mesh, "replicate": not self.shard_draft} if self.mesh else {}
        if self._drafts_with_copy:
            return [dataclasses.replace(self, quantize=self.draft_quantize[0]).load_target(loader)]
        return [
            loader(
                name, dtype=None, quantize=None if kind == "none" else kind, revision=None, **place
            )
            for name, kind in zip(self.draft, kinds, strict=True)
        ]

    def options(self, target: Model, drafts: list[Model]) -> dict[str, Any]:
        """The keyword arguments of `generate`. A lossy method's include its own `target`."""
        # Some methods time the target as they are built, which allocates a cache.
        scheduling.check_memory(target, self.batch_size, scheduling.DEFAULT_TOKENS)
        if self.translate:
            drafts = [drafters.translate(draft, target) for draft in drafts]
        same = ("max_new_tokens", "seed", "stop", "chat", "batch_size")
        shared = {name: getattr(self, name) for name in same}
        shared |= {"verifier": self.make_verifier(), "sampling": self.make_sampling()}
        method = registry.METHODS[self.method]
        parts = registry.Parts(target, drafts, self.batch_size, self._method_options(), shared)
        lossy = {"target": method.target(parts)} if method.target else {}
        return shared | {"drafter": method.build(parts)} | lossy

    def to_json(self) -> str:
        return json.dumps({"version": SETUP_VERSION, **self.changed()}, indent=2) + "\n"

    @property
    def _drafts_with_copy(self) -> bool:
        return registry.METHODS[self.method].copies_target and len(self.draft_quantize) == 1

    def _method_options(self) -> dict[str, Any]:
        names = {field.name for field in dataclasses.fields(self) if field.metadata["of_method"]}
        return {name: value for name, value in self.changed().items() if name in names}

    def _check_method(self) -> None:
        method, options = (
            registry.look_up("method", registry.METHODS, self.method),
            self._method_options(),
        )
        for name in options.keys() - set(method.options):
            takers = [key for key, other in registry.METHODS.items() if name in other.options]
            raise SpecdecError(
                f"{name} does not apply to method={self.method}, only to {', '.join(takers)}."
            )
        for name in set(method.required) - options.keys():
            raise SpecdecError(f"method={self.method} needs --{name}.")
        method.check(self.changed())
        for size in (*self.length, *([] if self.nodes is None else [self.nodes])):
            check_integer("length and nodes", size, 1, MOST_SLOTS)
        if len(self.length) not in (0, 1, len(self.draft)):
            raise SpecdecError("length takes one value, or one for each model of a chain.")
        is_timed = self.method == "auto" or self.rule == "cost"
        if is_timed and not isinstance(self.make_verifier(), verifiers.Match):
            raise SpecdecError(
                f"With verifier={self.verifier} the tokens depend on the guesses, and method=auto "
                "and rule=cost choose those by timing, so a seed would not repeat. Name a method "
                "with a fixed rule, such as --method=draft."
            )
        registry.look_up("rule", registry.RULES, self.rule or "fixed")
        if self.confidence is not None:
            check_number("confidence", self.confidence, 0, 1)
            if self.rule != "confidence":
                raise SpecdecError("confidence applies only with rule=confidence.")
        for name in {"top_k", "top_p", "min_p"} & self.changed().keys():
            if self.temperature == 0:
                raise SpecdecError(f"{name} has no effect when greedy. Set a temperature above 0.")

    def _check_devices(self) -> None:
        if self.mesh is not None:
            parse_mesh(self.mesh)
        needs = {
            "shard_draft": ("mesh", "draft"),
            "coordinator": ("mesh",),
            "processes": ("coordinator",),
            "process_id": ("coordinator",),
        }
        changed = self.changed().keys()
        for name, others in needs.items():
            if name in changed and not changed >= set(others):
                raise SpecdecError(f"{name} applies only with --{' and --'.join(others)}.")

    def _check_drafts(self) -> None:
        allowed = registry.METHODS[self.method].drafts
        if len(self.draft) not in allowed:
            wanted = f"{allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else allowed[0]
            fitting = [k for k, m in registry.METHODS.items() if len(self.draft) in m.drafts]
            raise SpecdecError(
                f"method={self.method} takes {wanted} draft models, but --draft names "
                f"{len(self.draft)}. With that many, choose from: {', '.join(fitting) or 'none'}."
            )
        if self.translate and not self.draft:
            raise SpecdecError("translate needs --draft.")
        count = len(self.draft) + self._drafts_with_copy
        if len(self.draft_quantize) not in (0, min(1, count), count):
            raise SpecdecError("draft_quantize needs --draft, and one value or one for each draft.")
        for kind in (*self.draft_quantize, self.quantize or "none"):
            registry.look_up("quantization", _QUANTIZATIONS, kind)


def _typed(field: dataclasses.Field[Any], value: Any) -> Any:
    """The value in the field's own form. Config files can hold anything."""
    if value is None:
        return field.default
    kind = field.metadata["kind"]
    listed = kind in ("list", "texts", "integers")
    allowed = {"switch": (bool,), "number": (int, float), "integer": (int,), "integers": (int,)}
    items = tuple(value) if listed and isinstance(value, list | tuple) else (value,)
    types = allowed.get(kind, (str,))
    if any(type(item) not in types for item in items):
        raise SpecdecError(f"{field.name} takes {types[-1].__name__} values, not {value!r:.60}.")
    return items if listed else value


def read_config(path: str | os.PathLike[str], record: type = Setup) -> dict[str, Any]:
    """Fields of `record` from JSON, or from a Python file with an ml_collections `get_config`."""
    try:
        if Path(path).suffix == ".py":
            values = runpy.run_path(os.fspath(path))["get_config"]().to_dict()
        else:
            with open(path, "rb") as file:
                values = json.loads(file.read(_LARGEST_FILE))
    except Exception as error:  # A Python config can raise anything.
        raise SpecdecError(
            f"Cannot read the config {path}: {type(error).__name__}: {error}. It must be a JSON "
            "object, or a .py file whose get_config() returns a ConfigDict."
        ) from error
    if not isinstance(values, Mapping):
        raise SpecdecError(f"The config {path} must hold one JSON object, with flags as its keys.")
    values = dict(values)
    if (version := values.pop("version", SETUP_VERSION)) != SETUP_VERSION:
        raise SpecdecError(
            f"The config {path} has version {version!r:.20}, but this specdec reads version "
            f"{SETUP_VERSION}. Upgrade specdec."
        )
    known = [field.name for field in dataclasses.fields(record)]
    if unknown := [name for name in values if name not in known]:
        raise SpecdecError(
            f"The config {path} has an unknown key, {unknown[0]!r:.40}. Keys: {', '.join(known)}."
        )
    return values
