"""Can a large model stop after its first layers? See docs/results.md.

python experiments/early_exit.py --config.prompts=FILE --out=DIR [--parts=...] [--quick]

Only `tradeoff` and `small_speed` time anything, so only they need a quiet machine.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from common import small_exit_model
from common.experiment import Experiment, contestant, load
from common.parts import Part, launch_parts
from common.tables import Row, speed_columns

import specdec
from specdec import training
from specdec.analysis import exits
from specdec.methods.setups import Setup

_RECORDING = ("target", "draft", "prompts", "longest", "splits", "recorded_tokens")
_SIGNALS = ("draft's confidence", "logit lens", "tuned lens", "probe", "probe and confidence")


def _prompts(experiment: Experiment) -> list[list]:
    """For training, validation and testing, dealt out in turn."""
    sizes = experiment.config.splits
    prompts = experiment.prompts(sum(sizes), experiment.config.longest)
    turns = sorted(((i + 0.5) / size, part) for part, size in enumerate(sizes) for i in range(size))
    return [[p for p, (_, own) in zip(prompts, turns, strict=True) if own == k] for k in range(3)]


def _recording(experiment: Experiment, part: int) -> Any:
    config = experiment.config
    return training.record(
        experiment.model("target"),
        _prompts(experiment)[part],
        experiment.out / "recordings" / ("train", "validation", "test")[part],
        config.layers,
        draft=experiment.model("draft"),
        max_new_tokens=config.recorded_tokens,
        batch_size=config.batch_size,
    )


def _lens(experiment: Experiment) -> str:
    data = _recording(experiment, 0)
    objective = training.TunedLens(
        experiment.model("target"), experiment.config.lens_layers, recording=data
    )
    return experiment.train("heads/lens", objective, data.examples(), **experiment.config.lens)


def _probes(experiment: Experiment, confidence: bool) -> dict[str, str]:
    """By layer, the folder of the probe that does best on the validation prompts."""

    def choose() -> dict[str, str]:
        target = experiment.model("target")
        data, held = _recording(experiment, 0), _recording(experiment, 1)
        objective = training.ExitProbe(target, confidence=confidence, recording=data)
        folders = [
            experiment.train(
                f"{name}-{rate}", objective, data.examples(), learning_rate=rate, **config.probe
            )
            for rate in config.probe_rates
        ]

        def score(layer: int, folder: str) -> float:
            scores = exits.confidences(target, held, layer, load(folder))
            return exits.auroc(scores, held.proposed == held.tokens)

        return {str(i): max(folders, key=functools.partial(score, i)) for i in config.layers}

    config, name = experiment.config, "heads/probe" + "-and-confidence" * confidence
    return experiment.cached(name, (*_RECORDING, "layers", "probe", "probe_rates"), choose)


def prediction(experiment: Experiment) -> Iterator[Row]:
    """AUROC, in percent, of each signal for "the target accepts the draft token"."""
    target = experiment.model("target")
    held, test = _recording(experiment, 1), _recording(experiment, 2)
    truth, lens = test.proposed == test.tokens, _lens(experiment)
    probes = [_probes(experiment, confidence) for confidence in (False, True)]
    print(f"The target accepts {truth.mean():.1%} of {len(truth):,} held-out tokens.\n")

    def signals(data: Any, layer: int) -> dict[str, np.ndarray]:
        heads = {"logit lens": None} | {
            name: load(folders[str(layer)])
            for name, folders in zip(_SIGNALS[3:], probes, strict=True)
        }
        if layer in experiment.config.lens_layers:
            heads["tuned lens"] = load(lens)
        found = {name: exits.confidences(target, data, layer, each) for name, each in heads.items()}
        return found | {_SIGNALS[0]: data.confidence}

    for layer in experiment.config.layers:
        scores, known = signals(test, layer), signals(held, layer)
        together = exits.combined(
            list(known.values()), held.proposed == held.tokens, list(scores.values())
        )
        gain = exits.auroc_gain(together, test.confidence, truth, test.answers)
        yield {
            "layers run": layer,
            **{
                name: 100 * exits.auroc(scores[name], truth) if name in scores else None
                for name in _SIGNALS
            },
            "all together": 100 * exits.auroc(together, truth),
            **{f"gain{end}": 100 * x for end, x in zip(("", " low", " high"), gain, strict=True)},
            "passed at 95% precision, draft": 100 * exits.coverage(test.confidence, truth, 0.95),
            "passed at 95% precision, together": 100 * exits.coverage(together, truth, 0.95),
        }


def _methods(experiment: Experiment) -> dict[str, dict[str, Any]]:
    """The arguments of `generate`, as the command would make them."""
    target, found = experiment.model("target"), {}
    name, quantize = experiment.config.target
    for label, fields, thresholds in (("plain", {"method": "plain"}, ()), *experiment.config.race):
        fields = dict(
            fields, quantize=quantize, max_new_tokens=experiment.config.max_new_tokens, seed=0
        )
        if fields.get("heads") == "probe":
            fields["heads"] = _probes(experiment, True)[str(fields["exit_layers"][0])]
        elif fields.get("heads"):
            fields["heads"] = _lens(experiment)
        if fields["method"] in ("draft", "confirm"):
            fields["draft"] = experiment.config.draft[0]
        drafts = (
            [experiment.model("draft")]
            if "draft" in fields
            else Setup(name, **fields).load_drafts()
        )
        for threshold in thresholds or [None]:
            options = Setup(name, **fields, exit_threshold=threshold).options(target, drafts)
            found[f"{label}, {threshold}" if thresholds else label] = {"target": target} | options
    return found


def tradeoff(experiment: Experiment) -> Iterator[Row]:
    """Greedy speed on held-out prompts, beside the agreement with the full model, in percent."""
    prompts, methods = _prompts(experiment)[2][: experiment.config.count], _methods(experiment)
    plain = specdec.generate(prompts=prompts, **methods.pop("plain"))
    speeds = experiment.benchmark({k: contestant(v) for k, v in methods.items()}, prompts)
    for label, options in methods.items():
        answers = specdec.generate(prompts=prompts, **options)
        judged = exits.fidelity(experiment.model("target"), answers)
        depths = [answer.stats.drafter.get("mean_exit_layer") for answer in answers]
        lengths = [len(answer.tokens) for answer in answers]
        same = sum(own.tokens == other.tokens for own, other in zip(answers, plain, strict=True))
        yield {
            "method": label,
            "mean exit layer": depths[0] and float(np.average(depths, weights=lengths)),
            **speed_columns(speeds[label]),
            "top-1 agreement": 100 * judged.agreement,
            "perplexity": judged.perplexity,
            "same answers": f"{same} of {len(answers)}",
        }


if __name__ == "__main__":
    launch_parts(
        "early_exit",
        [
            Part(prediction, "layers run", [[*_SIGNALS, "all together"], ["gain"]]),
            Part(tradeoff, "method", [["speed-up"], ["top-1 agreement"]]),
            Part(
                small_exit_model.small_quality, "method", [["mean exit layer"], ["changed answers"]]
            ),
            Part(small_exit_model.small_speed, "method", [["speed-up"]]),
        ],
    )
