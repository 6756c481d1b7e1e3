"""Races the trained methods on a model that is bound by memory. See docs/results.md.

    python experiments/trained_methods.py --gsm8k_train=train.jsonl --gsm8k_test=test.jsonl
    python experiments/trained_methods.py --parts=python --config.score_on=validation

`python` fine-tunes the model on a generated task, and then trains every method for it. `gsm8k`
trains the best head for the untuned model. The same command continues an interrupted run.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags
from common import synthetic_python, tables
from common.experiment import Experiment
from common.launcher import CONFIGS, define_parts, launch
from common.race import Method, Race

from specdec import drafters, training
from specdec.analysis import quality

PARTS = define_parts(["python", "gsm8k"])
TRAIN = flags.DEFINE_string("gsm8k_train", None, "GSM8K's training questions.")
TEST = flags.DEFINE_string("gsm8k_test", None, "Its test questions.")

Examples = Sequence[training.Example]


def head(race: Race, model: str, recipe: Mapping[str, Any], examples: Examples) -> Method:
    """Trains on recorded states. Heads that read the same states share one recording."""
    objective = getattr(training, recipe["objective"])(race.trainable(model), **recipe["options"])
    if "vocabulary" in recipe:
        objective = objective.with_vocabulary(examples, recipe["vocabulary"])
    folder, taps = race.out / f"{Path(model).name}-taps", race.experiment.config.recording.taps
    examples = training.record_taps(race.load(model), examples, folder, taps)
    trained = race.experiment.train(recipe["name"], objective, examples, **recipe["trainer"])
    drafter = functools.partial(drafters.load, trained, race.load(model))
    return race.fastest(Method(model, drafter, runs=(recipe["name"],)), recipe["settings"])


def tuned(race: Race, recipe: Mapping[str, Any], examples: Examples) -> Method:
    race.tune("base", examples, recipe["rounds"], getattr(training, recipe["objective"]))
    runs = tuple(each["name"] for each in recipe["rounds"])
    return race.fastest(Method(runs[-1], drafters.Jacobi, runs=runs), recipe["settings"])


def python(experiment: Experiment) -> list[tables.Row]:
    config = experiment.config
    system = {"role": "system", "content": config.system}
    pairs = {
        name: [
            dataclasses.replace(pair, prompt=[system, {"role": "user", "content": pair.prompt}])
            for pair in found
        ]
        for name, found in synthetic_python.splits(**config.prompts).items()
    }
    race, model = Race(experiment, pairs, synthetic_python.same_code, "base"), config.model
    objective = training.NextToken(race.trainable(model), **config.base.options)
    examples = training.encode_pairs(objective.model, pairs["train"])
    experiment.train("base", objective, examples, **config.base.trainer)
    print(f"The fine-tuned model gets {race.accuracy('base'):.1%} right.", flush=True)
    methods = {"Lookup": race.fastest(Method("base", drafters.Lookup), config.lookup)}
    recorded = examples[-config.recording.prompts :]
    methods |= {name: head(race, "base", recipe, recorded) for name, recipe in config.heads}
    methods |= {name: tuned(race, recipe, examples[::-1]) for name, recipe in config.tuned}
    return race.rows(methods)


def gsm8k(experiment: Experiment) -> list[tables.Row]:
    experiment = dataclasses.replace(
        experiment, config=experiment.config.copy_and_resolve_references()
    )
    config = experiment.config
    config.update(config.gsm8k.changes)
    train, test = (training.read_pairs(flag.value) for flag in (TRAIN, TEST))
    pairs = {"validation": train[-config.trials :], "test": test[: config.prompts.test]}
    race = Race(experiment, pairs, quality.same_number, config.model)
    asked = train[: -config.trials][: config.gsm8k.prompts]
    examples = training.encode_pairs(race.load(config.model), asked)
    answers = race.collect("gsm8k-answers", config.model, examples, block=1)
    name, recipe = config.gsm8k.head
    lookup = race.fastest(Method(config.model, drafters.Lookup), config.lookup)
    return race.rows({"Lookup": lookup, name: head(race, config.model, recipe, answers)})


def main(experiment: Experiment) -> None:
    if "gsm8k" in PARTS.value and not (TRAIN.value and TEST.value):
        raise app.UsageError("Pass --gsm8k_train and --gsm8k_test, or --parts=python.")
    for part in PARTS.value:
        rows = {"python": python, "gsm8k": gsm8k}[part](experiment)
        table = f"## {part}, on the {experiment.config.score_on} set\n\n{tables.markdown(rows)}"
        print(table, flush=True)
        experiment.write_text(f"{part}.md", table)


if __name__ == "__main__":
    sums = str(CONFIGS / "quick_sums.jsonl")
    quick = {"gsm8k_train": sums, "gsm8k_test": sums}
    launch(main, config="trained_methods.py", out="trained_methods", quick=quick)
