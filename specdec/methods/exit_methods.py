"""Builds the methods `confirm`, `calm` and `self` from their options."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from specdec.contracts import Drafter, Model
from specdec.early_exit import Calm, Confirm, Converged, EarlyExit, Policy, Ponder, SelfDraft, View
from specdec.early_exit.calibration import calibrate
from specdec.early_exit.parts import check_transformer
from specdec.errors import SpecdecError
from specdec.io.prompts import read_prompts
from specdec.methods.parts import Parts

EXITING = ("exit_layers", "exit_policy", "exit_threshold", "exit_queue", "heads")
CALIBRATING = ("tolerance", "calibration")

_CALM = ("margin", "top", "cosine", "classifier")
CONFIRMING, DECIDING = ("lens", "probe", "draft"), (*_CALM, "converged", "ponder")
POLICY_HELP = f"For confirm: {', '.join(CONFIRMING)}. Otherwise: {', '.join(DECIDING)}."


def check_self(options: Mapping[str, Any]) -> None:
    if "skip" in options:
        _refuse(options, ("exit_layers", "exit_policy"), "together with skip")
    if "exit_policy" in options:
        check_policy(DECIDING, options)
        return
    _refuse(options, ("exit_threshold", "exit_decay", "exit_queue"), "without an exit_policy")
    if len(options.get("exit_layers", ())) > 1:
        raise SpecdecError("Several exit_layers need an exit_policy to choose among them.")
    if not options.keys() & {"exit_layers", "skip"}:
        _refuse(options, ("heads",), "without exit_layers or skip")
        if "draft_quantize" not in options:
            raise SpecdecError(
                "method=self needs --exit_layers=N, --skip, --exit_policy or --draft_quantize."
            )


def confirming_target(parts: Parts) -> Model:
    target: Any = parts.target
    check_transformer(target)
    policy = Confirm(**parts.given(threshold="exit_threshold", measure="exit_policy"))
    tenth = {} if "heads" in parts.options else {"layers": round(target.config.layers / 10)}
    return _calibrated(_exiting(parts, target, policy, draft=parts.drafts[0], **tenth), parts)


def calm_target(parts: Parts) -> Model:
    return _calibrated(_exiting(parts, parts.target, _policy(parts)), parts)


def self_drafter(parts: Parts) -> Drafter:
    options = parts.options
    model: Any = parts.drafts[0] if parts.drafts else parts.target
    if "exit_policy" in options:
        model = _exiting(parts, model, _policy(parts))
    elif "exit_layers" in options:
        model = View.first(model, options["exit_layers"][0], parts.file("heads"))
    elif "skip" in options:
        model = View(model, options["skip"], parts.file("heads"))
    rule = dataclasses.replace(parts, drafts=[model]).length_rule()
    return SelfDraft(model, **rule | parts.given(length="length"))


def _policy(parts: Parts) -> Policy:
    name, threshold = parts.options.get("exit_policy"), parts.given(threshold="exit_threshold")
    if name == "ponder":
        return Ponder()
    if name == "converged":
        return Converged(**threshold)
    settings = parts.given(measure="exit_policy", decay="exit_decay")
    return Calm(**threshold, **settings, horizon=max(parts.generating["max_new_tokens"], 1))


def _exiting(parts: Parts, model: Any, policy: Policy, **defaults: Any) -> EarlyExit:
    settings = defaults | parts.given(layers="exit_layers", queue="exit_queue")
    return EarlyExit(model, policy, heads=parts.file("heads"), **settings)


def _calibrated(model: EarlyExit, parts: Parts) -> EarlyExit:
    if "tolerance" not in parts.options:
        return model
    prompts = [record.first_prompt() for record in read_prompts(parts.options["calibration"])]
    # A fixed seed, so that the same command finds the same threshold. Batches change no token.
    options: dict[str, Any] = {**parts.generating, "seed": 0, "batch_size": None}
    return calibrate(model, prompts, parts.options["tolerance"], **options).model


def check_policy(names: tuple[str, ...], options: Mapping[str, Any]) -> None:
    name = options.get("exit_policy", names[0])
    if name not in names:
        raise SpecdecError(f"This method has no exit_policy {name!r:.40}. Choose from {names}.")
    if name not in _CALM:
        _refuse(options, ("exit_decay",), f"with exit_policy={name}")
    if name == "ponder":
        _refuse(options, ("exit_threshold", *CALIBRATING), "with exit_policy=ponder")
    if options.keys() & set(CALIBRATING):
        if not options.keys() >= set(CALIBRATING):
            raise SpecdecError("--tolerance and --calibration=PROMPT_FILE need each other.")
        _refuse(options, ("exit_threshold",), "with a tolerance, which sets it")


def _refuse(options: Mapping[str, Any], names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if name in options:
            raise SpecdecError(f"{name} has no effect {reason}. Leave it out.")
