"""A whole set-up as plain values: what flags and config files describe."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, get_args

import jax

from specdec import drafters, ops, verifiers
from specdec.checkpoints.heads import NotAModelError
from specdec.checkpoints.heads.mtp import has_builtin_head
from specdec.checkpoints.loading import load
from specdec.contracts import MOST_SLOTS, Model, Sampling, Verifier
from specdec.decoding.hosts import join_hosts
from specdec.errors import SpecdecError, check_integer, check_number
from specdec.io.messages import checked_options
from specdec.methods import exit_methods, plugins, registry
from specdec.methods.head_methods import Loader
from specdec.methods.parts import RULES, Parts
from specdec.models.sharding import parse_mesh
from specdec.prompting import inputs
from specdec.runtime import sizing
from specdec.runtime.request import DEFAULT_TOKENS

SETUP_VERSION = 1
_SPEC = "or module:Class. Add :field=value to set a field."
_QUANTIZATIONS = dict.fromkeys(("none", "int16", "int8", "int4"))
_VERIFIER_FLAGS = {"lenient": "lenience", "threshold": "threshold"}


def _option(description: str, default: Any = None, *, of_method: bool = False) -> Any:
    about = {"help": description, "of_method": of_method}
    return dataclasses.field(default=default, metadata=about)


_of_method = functools.partial(_option, of_method=True)


@dataclasses.dataclass(frozen=True)
class Setup:
    """Each field is a flag and a key of config files. One that would have no effect is refused.

    `method` and `verifier` are specs: a name or `module:Class`, and then any scalar fields of that
    plug-in, as in `lookup:min_match=2`.
    """

    target: str = _option("The model whose output is wanted: a hub name, folder or GGUF file.")
    revision: str | None = _option("The target's branch, tag or commit on the hub.")
    base: str | None = _option("If the target is an adapter: the model to merge it into.")
    dtype: str | None = _option("The target's precision: float32, bfloat16 or float16.")
    quantize: str | None = _option("The target's weights: none, int16, int8 or int4.")
    kv_cache: str | None = _option("The target's keys and values on the CPU: float32 or float16.")
    draft: tuple[str, ...] = _option("Draft models, largest first, or one head.", ())
    draft_quantize: tuple[str, ...] = _option(
        "none, int16, int8 or int4, for all drafts or each. Default: int8 on the CPU kernels.", ()
    )

    mesh: str | None = _option("Spread over devices, as in data=2,model=4.")
    shard_draft: bool = _option("Split the drafts too, instead of copying them.", False)
    offload: bool = _option("For a target that is larger than memory.", False)
    coordinator: str | None = _option("With several hosts: HOST:PORT of the first, or auto.")
    processes: int | None = _option("With a coordinator: the number of hosts.")
    process_id: int | None = _option("With a coordinator: this host's number, from 0.")

    method: str = _option(f"{', '.join(registry.METHODS)}, {_SPEC}", "auto")
    length: tuple[int, ...] = _of_method("The depth of a draft, for each level of a chain.", ())
    nodes: int | None = _of_method("The size of a tree.")
    rule: str | None = _of_method(f"When drafting stops: {', '.join(RULES)}.")
    confidence: float | None = _of_method("Where rule=confidence stops.")
    lookup: bool = _of_method("Lookup drafts for the last draft.", False)
    translate: bool = _of_method("The drafts have another tokenizer.", False)
    heads: str | None = _of_method("A folder that `specdec train` wrote, or a published head.")
    index: str | None = _of_method("A file that `specdec index` wrote.")
    memory: str | None = _of_method("A file that `specdec generate --save_memory` wrote.")

    exit_layers: tuple[int, ...] = _of_method("After how many layers a token may exit.", ())
    exit_policy: str | None = _of_method(exit_methods.POLICY_HELP)
    exit_threshold: float | None = _of_method("The confidence that an exit needs. Default: 0.9.")
    exit_decay: float | None = _of_method("How fast that falls along an answer. CALM has 4.")
    exit_queue: int | None = _of_method(
        "How many tokens may wait for skipped layers. 0 fills those in."
    )
    tolerance: float | None = _of_method(
        "Sets the threshold: how far answers may stray, from 0 to 1."
    )
    calibration: str | None = _of_method("Prompts for the tolerance: a file.")
    skip: tuple[str, ...] = _of_method(
        "Layers that a self-draft leaves out, as in 9,10,11.mlp.", ()
    )

    verifier: str = _option(f"{', '.join(registry.VERIFIERS)}, {_SPEC}", "match")
    lenience: float | None = _option("For the lossy verifier lenient: from 0 to 1.")
    threshold: float | None = _option("For the lossy verifier threshold: a probability.")

    # None leaves a setting to the checkpoint, if `sampling` asks for that.
    temperature: float | None = _option("0 is greedy, and the default.")
    top_k: int | None = _option("Keep this many tokens. 0 keeps all.")
    top_p: float | None = _option("Keep this much probability. 1 keeps all.")
    min_p: float | None = _option("Keep tokens with this share of the top probability.")
    repetition_penalty: float | None = _option("Above 1, discourages repeats.")
    seed: int | None = _option("By default, a fresh one.")
    max_new_tokens: int = _option("The limit for each answer.", DEFAULT_TOKENS)
    stop: tuple[str, ...] = _option("A string that ends an answer. May repeat.", ())
    chat: bool = _option("Apply the model's chat template.", True)
    batch_size: int = _option("Prompts decoded together.", 1)
    sampling: str | None = _option("checkpoint starts from the model's own sampling settings.")
    eos_ids: tuple[int, ...] | None = _option("Ids that end an answer. Default: the model's.")
    chat_options: str | None = _option("The chat template's variables, as a JSON object.")
    skip_special_tokens: bool = _option("Leave special tokens out of the text.", True)

    def __post_init__(self) -> None:
        vars(self).update({name: _typed(name, getattr(self, name)) for name in FIELDS})
        vars(self).update({k: _typed(k, value) for k, value in expanded(self.changed()).items()})
        if not self.target:
            raise SpecdecError("No target was given. Name one with --target=NAME_OR_FOLDER.")
        self._check_method()
        self._check_drafts()
        self._check_devices()
        self.make_verifier()
        self.make_sampling()
        self.make_chat_options()
        for token in self.eos_ids or ():
            check_integer("An id in eos_ids", token, 0)
        inputs.seeds_for(self.seed, 1)
        check_integer("max_new_tokens", self.max_new_tokens, 0)
        check_integer("batch_size", self.batch_size, 1)

    def changed(self) -> dict[str, Any]:
        """The fields that differ from their defaults, or that overrule the checkpoint's."""
        neutral = {} if self.sampling else vars(Sampling())
        values = {k: getattr(self, k) for k, f in FIELDS.items() if getattr(self, k) != f.default}
        return {k: value for k, value in values.items() if value != neutral.get(k)}

    def make_sampling(self, target: Model | None = None) -> Sampling:
        """The sampling flags, on top of the target's own settings if `sampling` asks for those."""
        if target is not None and (self.sampling or not self._sampling_flags()):
            return self._on_top_of(inputs.sampling_for(target, self.sampling))
        return self._on_top_of(None)

    def _sampling_options(self, target: Model) -> dict[str, Any]:
        """`sampling`, and any `processors` that the target's own settings bring."""
        if self.sampling is None:
            return {"sampling": self.make_sampling(target)}
        base, processors = inputs.processors_for(target, self.sampling)
        return {"sampling": self._on_top_of(base)} | (
            {"processors": tuple(processors)} if processors else {}
        )

    def _sampling_flags(self) -> dict[str, Any]:
        return {k: getattr(self, k) for k in vars(Sampling()) if getattr(self, k) is not None}

    def _on_top_of(self, base: Sampling | None) -> Sampling:
        if self.sampling not in (None, "checkpoint"):
            raise SpecdecError(f"sampling can only be checkpoint, not {self.sampling!r:.60}.")
        given = self._sampling_flags()
        sampling = dataclasses.replace(base or Sampling(), **given)
        is_greedy = sampling.temperature == 0 and (base is not None or self.sampling is None)
        for name in {"top_k", "top_p", "min_p"} & given.keys():
            if is_greedy and given[name] != getattr(Sampling, name):
                raise SpecdecError(f"{name} has no effect when greedy. Set a temperature above 0.")
        return sampling

    def make_chat_options(self) -> dict[str, Any] | None:
        if self.chat_options is None:
            return None
        try:
            return checked_options(json.loads(self.chat_options))
        except (json.JSONDecodeError, RecursionError) as error:
            raise SpecdecError(
                f"chat_options is not JSON ({error}). Write it like "
                """--chat_options='{"enable_thinking": false}'."""
            ) from None

    def encode(self, target: Model, prompt: Any, label: str = "The prompt") -> list[int]:
        return inputs.encode_with_options(
            target, prompt, self.chat, label, self.make_chat_options()
        )

    def make_verifier(self) -> Verifier:
        name, texts = plugins.split(registry.VERIFIERS, self.verifier)
        build = registry.find_verifier(name)
        fields, required = plugins.parameters(build)
        settings = plugins.read_settings(fields, texts)
        for verifier, flag in _VERIFIER_FLAGS.items():
            if getattr(self, flag) is not None:
                if self.verifier != verifier:
                    raise SpecdecError(f"{flag} applies only with verifier={verifier}.")
                return build(getattr(self, flag))
        plugins.check_settings(f"verifier={name}", fields, required, settings)
        return plugins.make(Verifier, build, **settings)

    def load_target(self, loader: Callable[..., Model] = load) -> Model:
        quantize = None if self.quantize == "none" else self.quantize
        if self.coordinator is not None and not jax.distributed.is_initialized():
            join_hosts(self.coordinator, self.processes, self.process_id)
        optional = ("mesh", "offload", "kv_cache", "base")
        place = {k: v for k, v in self.changed().items() if k in optional}
        return loader(
            self.target, dtype=self.dtype, quantize=quantize, revision=self.revision, **place
        )

    def load_drafts(
        self, loader: Callable[..., Model] = load, target: Model | None = None
    ) -> list[Any]:
        """The draft models, or the head. A head needs the target, which is loaded unless given."""
        # Outside the native kernels, the CPU is much slower with quantized weights.
        kinds = self.draft_quantize or ("int8" if ops.native_available() else "none",)
        kinds = kinds * len(self.draft) if len(kinds) == 1 else kinds
        place = {"mesh": self.mesh, "replicate": not self.shard_draft} if self.mesh else {}
        if self._drafts_with_copy:
            return [dataclasses.replace(self, quantize=self.draft_quantize[0]).load_target(loader)]

        shared = loader if isinstance(loader, Loader) else Loader(loader)

        def load_one(name: str, quantize: str | None) -> Any:
            is_target = _same_checkpoint(name, self.target)
            if not is_target or not has_builtin_head(target or self.load_target(shared)):
                with contextlib.suppress(NotAModelError):
                    return loader(name, dtype=None, quantize=quantize, revision=None, **place)
            quantize = quantize if self.draft_quantize else "auto"
            return shared.head(name, target or self.load_target(shared), quantize)

        pairs = zip(self.draft, kinds, strict=True)
        return [load_one(name, None if kind == "none" else kind) for name, kind in pairs]

    def options(self, target: Model, drafts: list[Model]) -> dict[str, Any]:
        """The keyword arguments of `generate`. A lossy method's include its own `target`."""
        # Some methods time the target as they are built, which allocates a cache.
        sizing.check_rows(target, self.batch_size, DEFAULT_TOKENS)
        if self.translate:
            drafts = [drafters.translate(draft, target) for draft in drafts]
        same = ("max_new_tokens", "seed", "stop", "chat", "batch_size")
        shared = {name: getattr(self, name) for name in same} | self.text_options()
        shared |= {"verifier": self.make_verifier()} | self._sampling_options(target)
        method, options = self._method, self._method_options()
        parts = Parts(target, drafts, self.batch_size, options, shared, self._settings())
        lossy = {"target": method.target(parts)} if method.target else {}
        return shared | {"drafter": method.build(parts)} | lossy

    def text_options(self) -> dict[str, Any]:
        """Those of `eos_ids`, `chat_options` and `skip_special_tokens` that are set."""
        values = self.changed() | (
            {"chat_options": self.make_chat_options()} if self.chat_options else {}
        )
        return {
            k: values[k] for k in ("eos_ids", "chat_options", "skip_special_tokens") if k in values
        }

    def to_json(self) -> str:
        return json.dumps({"version": SETUP_VERSION, **self.changed()}, indent=2) + "\n"

    @property
    def _method(self) -> registry.Method:
        return registry.find_method(self.method)

    @property
    def _drafts_with_copy(self) -> bool:
        return self._method.copies_target and len(self.draft_quantize) == 1

    def _method_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.changed().items() if name in _OF_METHODS}

    def _settings(self) -> dict[str, Any]:
        """The drafter's fields that `method` sets."""
        method, (name, texts) = self._method, plugins.split(registry.METHODS, self.method)
        settings = plugins.read_settings(method.fields, texts)
        known = dict.fromkeys(method.options, plugins.ANY) | dict(method.fields)
        required = set(method.required) - set(method.options)
        plugins.check_settings(f"method={name}", known, required, settings)
        return settings

    def _check_method(self) -> None:
        method, options = self._method, self._method_options()
        self._settings()
        for name in options.keys() - set(method.options):
            takers = [key for key, other in registry.METHODS.items() if name in other.options]
            raise SpecdecError(
                f"{name} does not apply to method={self.method}, only to {', '.join(takers)}."
            )
        for name in set(method.required) & set(method.options) - options.keys():
            raise SpecdecError(f"method={self.method} needs --{name}.")
        method.check(self.changed())
        for size in (*self.length, *([] if self.nodes is None else [self.nodes])):
            check_integer("length and nodes", size, 1, MOST_SLOTS)
        if len(self.length) not in (0, 1, len(self.draft)):
            raise SpecdecError("length takes one value, or one for each model of a chain.")
        is_timed = method.origin is drafters.auto or self.rule == "cost"
        if is_timed and not isinstance(self.make_verifier(), verifiers.Match):
            raise SpecdecError(
                f"With verifier={self.verifier} the tokens depend on the draft, which method=auto "
                "and rule=cost size by timing, so a seed would not repeat. Name a method with a "
                "fixed rule, such as --method=draft."
            )
        plugins.look_up("rule", RULES, options.get("rule", "fixed"))
        if self.confidence is not None:
            check_number("confidence", self.confidence, 0, 1)
            if self.rule != "confidence":
                raise SpecdecError("confidence applies only with rule=confidence.")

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
        allowed = self._method.drafts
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
            plugins.look_up("quantization", _QUANTIZATIONS, kind)


FIELDS = {field.name: field for field in dataclasses.fields(Setup)}
TYPES: dict[str, Any] = {name: (get_args(f.type) or [f.type])[0] for name, f in FIELDS.items()}
"""The type of each field's value, or of its items."""
TYPES["eos_ids"] = int
LISTS = {"eos_ids", *(name for name, field in FIELDS.items() if field.default == ())}
"""The fields that hold several values. No `eos_ids` at all differs from its default, None."""
_OF_METHODS = tuple(name for name, field in FIELDS.items() if field.metadata["of_method"])
DRAFT_FIELDS = ("draft", "draft_quantize")
METHOD_FIELDS = ("method", "verifier", *_VERIFIER_FLAGS.values(), *_OF_METHODS)
SPEC_FIELDS = (*METHOD_FIELDS[1:], *DRAFT_FIELDS, "quantize", "dtype", "kv_cache")
"""The fields that the spec of a method can set."""


def expanded(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Moves the settings of `fields["method"]` that are flags to their own keys.

    So `draft:length=3` is the same set-up as `--method=draft --length=3`. After `verifier=`, the
    verifier's own fields go to its spec. All other settings stay in the method's.
    """
    name, settings = plugins.split(registry.METHODS, str(fields.get("method", Setup.method)))
    method, found = registry.find_method(name), dict[str, Any](method=name)
    of_verifier: set[str] = set()
    while settings:
        key, _, text = (setting := settings.pop(0)).partition("=")
        if key == "verifier":
            found[key], settings = plugins.split(registry.VERIFIERS, ":".join([text, *settings]))
            build = registry.find_verifier(found[key])
            of_verifier = plugins.parameters(build)[0].keys() - {_VERIFIER_FLAGS.get(found[key])}
        elif key in of_verifier:
            found["verifier"] += f":{setting}"
        elif (key := method.flags.get(key, key)) in SPEC_FIELDS and key not in method.fields:
            found[key] = _parsed(key, text)
        else:
            found["method"] += f":{setting}"
    for key in found.keys() & fields.keys() - {"method"}:
        raise SpecdecError(f"{key} is set both in method={fields['method']} and on its own.")
    return {**fields, **found}


def _parsed(name: str, text: str) -> Any:
    """A field's value in a spec. `_typed` refuses what does not come out with the right type."""
    parse = str if TYPES[name] is str else plugins.parse
    return [parse(item) for item in text.split("+")] if FIELDS[name].default == () else parse(text)


def _typed(name: str, value: Any) -> Any:
    """The value in the field's own form. Config files can hold anything."""
    if value is None:
        return FIELDS[name].default
    if name == "chat_options" and isinstance(value, Mapping):
        with contextlib.suppress(TypeError, ValueError):
            return json.dumps(value, ensure_ascii=False)
    listed, kind = name in LISTS, TYPES[name]
    items = tuple(value) if listed and isinstance(value, list | tuple) else (value,)
    if any(type(item) not in ((int, float) if kind is float else (kind,)) for item in items):
        raise SpecdecError(f"{name} takes {kind.__name__} values, not {value!r:.60}.")
    return items if listed else value


def _same_checkpoint(first: str, second: str) -> bool:
    return len({os.path.realpath(os.path.expanduser(name)) for name in (first, second)}) == 1
