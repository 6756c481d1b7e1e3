"""A small model that is trained to exit early, on a synthetic text-to-SQL task."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import synthetic_sql
from exit_lab import kept, out, train
from lab import Lab, load
from studies import Row

import specdec
from specdec import training
from specdec.analysis import quality
from specdec.analysis.bench import intervals
from specdec.methods.setups import Setup
from specdec.models import TransformerConfig

_LONGEST_ANSWER, _RECORDED = 64, 256
_OBJECTIVES = {"classifier": training.ExitClassifier, "ponder": training.Ponder}
_CALIBRATING = ("small_checkpoint", "small_race", "small_splits", "tolerance", "thresholds")


@functools.cache
def _splits(*sizes: int) -> list[list[training.Pair]]:
    """For training, calibration and testing. No two share a schema."""
    return synthetic_sql.disjoint(sizes, seeds=range(len(sizes)))


def _model(lab: Lab) -> str:
    config, info = lab.config, synthetic_sql.model_info()
    if config.small_checkpoint:
        return config.small_checkpoint
    sizes = TransformerConfig(len(info.tokenizer.vocabulary), **config.small_model)
    fresh = training.fresh_model(sizes, info)
    examples = training.encode_pairs(fresh, _splits(*config.small_splits)[0])
    objective = training.LayerSkip(fresh, **config.small_loss)
    return train("small/model", objective, examples, **config.small_training)


def _heads(lab: Lab, folder: str, name: str, layers: list[int]) -> str:
    prompts = [pair.prompt for pair in _splits(*lab.config.small_splits)[0][:_RECORDED]]
    model, place = load(folder), out("small", "recording")
    data = training.record(model, prompts, place, layers, max_new_tokens=_LONGEST_ANSWER)
    objective = _OBJECTIVES[name](model, recording=data)
    return train(f"small/{name}", objective, data.examples(), **lab.config.small_heads)


def _contestants(lab: Lab) -> dict[str, dict[str, Any]]:
    """The arguments of `generate`. Each threshold is calibrated on the share of changed answers."""
    config, folder, found = lab.config, _model(lab), {}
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
            fields["heads"] = _heads(lab, folder, fields["heads"], fields["exit_layers"])
        if fields["method"] == "calm" and fields["exit_policy"] != "ponder":
            work = functools.partial(calibrated, fields)
            fields["exit_threshold"] = kept(lab, f"threshold of {label}", _CALIBRATING, work)
        found[label] = options(**fields)
    return found


def small_quality(lab: Lab) -> Iterator[Row]:
    """On unseen schemas. The tolerance bounds the changed answers, which are in percent."""
    contestants, plain = _contestants(lab), None
    model = contestants["plain"]["target"]
    examples = training.encode_pairs(model, _splits(*lab.config.small_splits)[2])
    for label, options in contestants.items():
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
            "tokens a round": sum(lengths) / sum(result.stats.rounds for result in results),
            "changed answers": 100 * float(np.mean(changed)),
            "exact match": 100 * float(np.mean(quality.matches(model, results, examples))),
        }


def small_speed(lab: Lab) -> Iterator[Row]:
    """Whole `generate` calls at batch 1, prefill included, taking turns on each test prompt."""
    contestants = _contestants(lab)
    pairs = _splits(*lab.config.small_splits)[2][: lab.config.small_timed]
    laps: dict[str, list[np.ndarray]] = {label: [] for label in contestants}
    for seed, pair in enumerate([pairs[0], *pairs]):
        for label, options in contestants.items():
            changes = ({"seed": seed}, {"seed": seed, "max_new_tokens": 1})
            laps[label].append(np.array([_lap(pair.prompt, options | each) for each in changes]))
    # The first turn compiles.
    whole, first = ({k: np.array(own)[1:, i] for k, own in laps.items()} for i in (0, 1))
    for label in contestants:
        later = speedup(whole[label] - first[label], whole["plain"] - first["plain"])
        yield {
            "method": label,
            "tokens a second": float(np.divide(*whole[label].sum(0))),
            **speedup(whole[label], whole["plain"]),
            "after the first token": later["speed-up"],
        }


def _lap(prompt: str, options: dict[str, Any]) -> tuple[int, float]:
    began = time.perf_counter()
    return len(specdec.generate(prompts=prompt, **options).tokens), time.perf_counter() - began


def speedup(laps: Any, plain: Any) -> Row:
    """The columns for pairs of tokens and seconds."""
    found = intervals.of_totals(np.hstack([laps, plain]), lambda n, t, m, u: n / t / (m / u))
    return {"speed-up": found.value, "speed-up low": found.low, "speed-up high": found.high}
