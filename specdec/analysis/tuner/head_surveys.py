"""What a head's chains should gain, from one short run of the longest.

A head reads the target's hidden states, so it cannot be replayed over a text as a model is. Each
round of the run shows instead what every shorter chain would have had accepted in that round.
"""

import dataclasses
from typing import Any

import numpy as np

from specdec.analysis.bench import timing
from specdec.analysis.bench.intervals import of_totals
from specdec.analysis.bench.workload import Workload
from specdec.analysis.tuner.pilot_run import PilotRun
from specdec.analysis.tuner.simulation import Prediction
from specdec.analysis.tuner.traces import LONGEST_DRAFT
from specdec.contracts import Model
from specdec.decoding.statistics import Stats
from specdec.drafters.adaptive.head_times import drafting_costs
from specdec.drafters.adaptive.loading import drafter_for
from specdec.models.heads import Heads
from specdec.runtime import jobs

_PILOT_LENGTH = 7
"""For a head that has no block to set its length."""


@dataclasses.dataclass(frozen=True)
class HeadSurvey:
    """`drafting` and `widths` are the costs of 0, 1, 2, ... draft tokens, in plain steps."""

    batches: list[list[Stats]]
    drafting: list[float]
    widths: list[float]
    plain_step_seconds: float
    cache_bytes: int

    @property
    def acceptance(self) -> float:
        stats = Stats.pooled([row for batch in self.batches for row in batch])
        return stats.acceptance_rate or 0.0

    def predict(self, length: int) -> Prediction:
        def rounds(row: Stats) -> float:
            accepted = row.accepted_by_depth
            return row.rounds * (row.rounds + sum(accepted)) / (row.rounds + sum(accepted[:length]))

        cost = self.drafting[length] + self.widths[length]
        # An answer that ends on a draft token has no bonus token in its last round.
        rows = [
            [(len(row.from_drafter), min(rounds(row), len(row.from_drafter))) for row in batch]
            for batch in self.batches
        ]
        # The rows of a batch wait for the slowest.
        samples = np.array([np.max(batch, 0) for batch in rows]) * [1, cost]
        tokens, total = np.concatenate(rows).sum(0)
        return Prediction(
            of_totals(samples, lambda plain, cost: plain / cost), float(tokens / total)
        )


def survey_head(target: Model, head: Heads, workload: Workload, **conditions: Any) -> HeadSurvey:
    """Decodes with the head's longest chain, and times that chain and the shortest."""
    run = PilotRun(target, workload, **conditions)
    longest = min(getattr(head, "length", _PILOT_LENGTH), LONGEST_DRAFT)
    shortest, pilot = (drafter_for(head, length=n, branching=1) for n in (1, longest))

    batches, cache_bytes = [], 0
    for options in run.batches():
        job = next(jobs.plan(drafter=pilot, **options))
        cache_bytes = max(cache_bytes, job.nbytes)
        batches.append([result.stats for result in job.run()])

    step, ends = drafting_costs(target, [shortest, pilot], run.batch_size, 5, run.sampling)
    (seconds,) = timing.pass_seconds([(target, pilot.depth + 1)], run.batch_size)
    drafting = [0.0, *np.linspace(min(ends), ends[1], pilot.depth).tolist()]
    return HeadSurvey(batches, drafting, [each / seconds[0] for each in seconds], step, cache_bytes)
