"""Compares the tuner's genetic search with exhaustive search and with random search.

python experiments/tune_vs_exhaustive.py --prompts=FILE
"""

import random
import statistics
from pathlib import Path

from absl import flags
from common import tables
from common.experiment import Experiment
from common.launcher import QUICK_PROMPTS, launch

from specdec import clock
from specdec.analysis import Space, Workload
from specdec.analysis.tuner import tuning
from specdec.analysis.tuner.search import evolve
from specdec.methods.setups import Setup

PROMPTS = flags.DEFINE_string("prompts", None, "A prompt file.")


def main(experiment: Experiment) -> None:
    config = experiment.config
    space = Space(**config.space)
    setup = Setup(config.target, method="plain", max_new_tokens=config.max_new_tokens)
    workload = Workload(Path(PROMPTS.value), limit=config.prompts, turns=1)
    simulator = tuning.explore(setup, space, workload).simulator

    watch = clock.Stopwatch()
    scores = {candidate: simulator.predict(candidate).speedup.value for candidate in space}
    best = max(scores, key=scores.__getitem__)
    print(
        f"Scoring all {len(scores):,} set-ups took {watch.cpu_seconds:.0f} s. The median "
        f"is {statistics.median(scores.values()):.2f}x, and the best {scores[best]:.2f}x: "
        f"{tuning.spell(best)}\n"
    )
    rows = []
    for budget in config.evaluations:
        seeds, values = range(config.seeds), list(scores.values())
        searches = {
            "genetic": [evolve(space, scores.__getitem__, budget, seed).values() for seed in seeds],
            "random": [random.Random(s).sample(values, min(budget, len(values))) for s in seeds],
        }
        for name, runs in searches.items():
            shares = [max(run) / scores[best] for run in runs]
            rows.append(
                {
                    "search": name,
                    "set-ups scored": budget,
                    "found the best": f"{shares.count(1)}/{len(shares)}",
                    "mean share of it": f"{statistics.mean(shares):.1%}",
                    "worst share": f"{min(shares):.1%}",
                }
            )
    print(tables.markdown(rows))


if __name__ == "__main__":
    launch(
        main, config="tune_vs_exhaustive.py", quick={"prompts": QUICK_PROMPTS}, required=["prompts"]
    )
