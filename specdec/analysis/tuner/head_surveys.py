"""What a head's chains should gain, from one short run of the longest.

A head reads the target's hidden states, so it cannot be replayed over a text as a model is. Each
round of the run shows instead what every shorter chain would have had accepted in that round.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specdec.analysis.bench import timing
from specdec.analysis.bench.benchmarking import Progress
from specdec.analysis.bench.intervals import of_totals
from specdec.analysis.bench.workload import Workload
from specdec.analysis.tuner.simulation import Prediction
from specdec.analysis.tuner.surveys import check_conditions
from specdec.analysis.tuner.traces import LONGEST_DRAFT
from specdec.contracts import Model, Sampling
from specdec.decoding.statistics import Stats
from specdec.drafters.adaptive.head_times import drafting_costs
from specdec.drafters.adaptive.loading import drafter_for
from specdec.models.heads import Heads
from specdec.runtime import inputs, scheduling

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
        return sum(stats.accepted_by_depth) / max(sum(stats.offered_by_depth), 1)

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


def survey_head(
    target: Model,
    head: Heads,
    workload: Workload,
    *,
    sampling: Sampling | None = None,
    max_new_tokens: int = 64,
    seed: int = 0,
    stop: str | Sequence[str] | None = None,
    chat: bool = True,
    chat_options: Mapping[str, Any] | None = None,
    eos_ids: Sequence[int] | None = None,
    skip_special_tokens: bool = True,
    batch_size: int = 1,
    progress: Progress = lambda *_: None,
) -> HeadSurvey:
    """Decodes with the head's longest chain, and times that chain and the shortest."""
    check_conditions(target, workload, max_new_tokens, batch_size, chat, chat_options)
    sampling = inputs.sampling_for(target, sampling)
    longest = min(getattr(head, "length", _PILOT_LENGTH), LONGEST_DRAFT)
    shortest, pilot = (drafter_for(head, length=n, branching=1) for n in (1, longest))
    options: dict[str, Any] = {"sampling": sampling, "stop": stop, "chat": chat, "eos_ids": eos_ids}
    options |= {"chat_options": chat_options, "skip_special_tokens": skip_special_tokens}
    options |= {"drafter": pilot, "max_new_tokens": max_new_tokens, "batch_size": batch_size}

    batches, cache_bytes = [], 0
    count = -(-len(workload) // batch_size)
    for index, questions in enumerate(workload.batches(batch_size)):
        progress("Recording", index, count)
        prompts = [question.prompt for question in questions]
        seeds = inputs.seeds_for(seed, len(prompts), index * batch_size)
        job = next(scheduling.plan(target, prompts, seed=seeds, **options))
        cache_bytes = max(cache_bytes, timing.state_bytes(job))
        batches.append([result.stats for result in job.run()])

    progress("Timing single passes", count, count)
    step, ends = drafting_costs(target, [shortest, pilot], batch_size, 5, sampling)
    (seconds,) = timing.pass_seconds([(target, pilot.depth + 1)], batch_size)
    drafting = [0.0, *np.linspace(min(ends), ends[1], pilot.depth).tolist()]
    return HeadSurvey(batches, drafting, [each / seconds[0] for each in seconds], step, cache_bytes)
