"""The parts of early_exit.py that train a small model to exit early, on synthetic SQL."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import specdec
from common import synthetic_sql
from common.experiment import Experiment, contestant, load
from common.tables import Row, speed_columns
from specdec import analysis, training
from specdec.analysis import quality
from specdec.methods.setups import Setup
from specdec.models import TransformerConfig

_LONGEST_ANSWER, _RECORDED = 64, 256
_OBJECTIVES = {"classifier": training.ExitClassifier, "ponder": training.Ponder}
_CALIBRATING = ("small_checkpoint", "small_race", "small_splits", "tolerance", "thresholds")
_splits = functools.cache(synthetic_sql.splits)  # For training, calibration and testing.


def _model(experiment: Experiment) -> str:
    config, info = experiment.config, synthetic_sql.model_info()
    if config.small_checkpoint:
        return config.small_checkpoint
    sizes = TransformerConfig(len(info.tokenizer.vocabulary), **config.small_model)
    fresh = training.fresh_model(sizes, info)
    examples = training.encode_pairs(fresh, _splits(*config.small_splits)[0])
    objective = training.LayerSkip(fresh, **config.small_loss)
    return experiment.train("small/model", objective, examples, **config.small_training)


def _heads(experiment: Experiment, folder: str, name: str, layers: list[int]) -> str:
    prompts = [pair.prompt for pair in _splits(*experiment.config.small_splits)[0][:_RECORDED]]
    model, place = load(folder), experiment.out / "small" / "recording"
    data = training.record(model, prompts, place, layers, max_new_tokens=_LONGEST_ANSWER)
    objective = _OBJECTIVES[name](model, recording=data)
    return experiment.train(
        f"small/{name}", objective, data.examples(), **experiment.config.small_heads
    )


def _methods(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """The arguments of `generate`. Each threshold is calibrated on the share of changed answers."""
    config, folder, found = experiment.config, _model(experiment), {}
    prompts = [pair.prompt for pair in _splits(*config.small_splits)[1]]

    def options(**fields: Any) -> dict[str, Any]:
        setup = Setup(folder, max_new_tokens=_LONGEST_ANSWER, seed=0, **fields)
        return {"target": load(folder)} | setup.options(load(folder), [])

    def calibrated(fields: dict[str, Any]) -> float:
        return specdec.calibrate(
            options(**fields)["target"],
            prompts,
            config.tolerance,
            distance=lambda result, reference: result.tokens != reference.tokens,
            thresholds=config.thresholds,
            max_new_tokens=_LONGEST_ANSWER,
        ).threshold

    for label, fields in (("plain", {"method": "plain"}), *config.small_race):
        fields = dict(fields)
        if "heads" in fields:
            fields["heads"] = _heads(experiment, folder, fields["heads"], fields["exit_layers"])
        if fields["method"] == "calm" and fields["exit_policy"] != "ponder":
            work = functools.partial(calibrated, fields)
            fields["exit_threshold"] = experiment.cached(
                f"threshold of {label}", _CALIBRATING, work
            )
        found[label] = options(**fields)
    return found


def small_quality(experiment: Experiment) -> Iterator[Row]:
    """On unseen schemas. The tolerance bounds the changed answers, which are in percent."""
    methods, plain = _methods(experiment), None
    model = methods["plain"]["target"]
    examples = training.encode_pairs(model, _splits(*experiment.config.small_splits)[2])
    for label, options in methods.items():
        results = specdec.generate(
            prompts=[e.prompt for e in examples], **options | {"batch_size": 8}
        )
        plain, lengths = plain or results, [len(result.tokens) for result in results]
        depths = [r.stats.drafter.get("mean_exit_layer", model.config.layers) for r in results]
        changed = [a.tokens != b.tokens for a, b in zip(results, plain, strict=True)]
        yield {
            "method": label,
            "threshold": getattr(getattr(options["target"], "policy", None), "threshold", None),
            "mean exit layer": float(np.average(depths, weights=lengths)),
            "acceptance length": sum(lengths) / sum(result.stats.rounds for result in results),
            "changed answers": 100 * float(np.mean(changed)),
            "exact match": 100 * float(np.mean(quality.matches(model, results, examples))),
        }


def small_speed(experiment: Experiment) -> Iterator[Row]:
    """Against plain decoding on the test prompts, at batch 1."""
    options = _methods(experiment)
    model, methods = options.pop("plain")["target"], {k: contestant(v) for k, v in options.items()}
    pairs = _splits(*experiment.config.small_splits)[2][: experiment.config.small_timed]
    prompts = [pair.prompt for pair in pairs]
    report = analysis.benchmark(model, methods, prompts, max_new_tokens=_LONGEST_ANSWER)
    for label in methods:
        found = report.overall[label]
        yield {"method": label, **speed_columns(found), "with prefill": found.speedup_with_prefill}
