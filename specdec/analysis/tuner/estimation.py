"""Predicts what a draft model will gain, before a long run."""

import dataclasses
from typing import Any

from specdec.analysis import theory
from specdec.analysis.bench import tables, timing
from specdec.analysis.bench.intervals import Interval
from specdec.analysis.bench.workload import Workload
from specdec.analysis.tuner import traces
from specdec.analysis.tuner.head_surveys import survey_head
from specdec.analysis.tuner.simulation import Candidate, Prediction
from specdec.analysis.tuner.surveys import survey
from specdec.contracts import Model
from specdec.drafters.adaptive.loading import draft_of
from specdec.models.heads import Heads

PROMPTS = 6
_CLOSE_ENOUGH = 0.99


@dataclasses.dataclass(frozen=True)
class Estimate(tables.Printable):
    """What a chain of `n` draft tokens should gain. `print` it to read it.

    Attributes:
        acceptance: The share of positions at which the draft gives the target's token.
        draft_step: A pass of the draft with its overhead, in plain decoding steps.
        widths: The target's pass over 0, 1, 2, ... draft tokens, in plain decoding steps.
        predictions: For the lengths 0, 1, 2, ... Intervals cover the choice of prompts.
        best_length: The shortest within 1% of the best. 0 means that plain decoding wins.
        weight_bytes: Of both models.
        cache_bytes: Of both models, for the longest prompt.
        drafting: For a head, the cost of drafting each length, which for a block is not in
            proportion to it. `draft_step` is then that of one token.
    """

    acceptance: float
    plain_step_seconds: float
    draft_step: float
    widths: list[float]
    predictions: list[Prediction]
    best_length: int
    weight_bytes: int
    cache_bytes: int
    drafting: list[float] | None = None

    @property
    def speedup(self) -> Interval:
        """At the best length."""
        return self.predictions[self.best_length].speedup

    def _step(self, length: int) -> float:
        return self.drafting[length] / length if self.drafting else self.draft_step

    def _blocks(self) -> tuple[tables.Table | str, ...]:
        rows = [
            [
                f"{length}{' *' if length == self.best_length else ''}",
                f"{self.widths[length]:.2f}",
                f"{prediction.tokens_per_round:.2f}",
                f"{prediction.speedup:.2f}",
                f"{theory.speedup(self.acceptance, length, self._step(length), self.widths):.2f}",
            ]
            for length, prediction in enumerate(self.predictions)
            if 0 < length <= max(8, self.best_length + 2)
        ]
        best = max(self.best_length, 1)
        needed = theory.break_even(best, self._step(best), self.widths)
        even = "No acceptance would pay" if needed is None else f"It breaks even at {needed:.0%}"
        advice = f"Use length={self.best_length}: the predicted speed-up is {self.speedup:.2f}."
        return (
            f"The draft agrees on {self.acceptance:.0%} of the tokens. {even}. A plain step takes "
            f"{self.plain_step_seconds * 1e3:.1f} ms, and the draft's step {self.draft_step:.2f} "
            f"of that. Weights take {self.weight_bytes / 1e9:.2f} GB and caches "
            f"{self.cache_bytes / 1e9:.2f} GB.",
            tables.table(["length", "verify", "acceptance length", "speed-up", "by formula"], rows),
            advice if self.best_length else "This draft does not pay here. Decode without it.",
        )


def estimate(target: Model, draft: Any, prompts: Any, **conditions: Any) -> Estimate:
    """Records where the draft agrees with the target, times their passes, and simulates rounds.

    Args:
        target: The model whose output is wanted.
        draft: A cheaper model with the same tokenizer, a head, or what `drafters.load` gave.
        prompts: A `Workload`, or what one takes, of which six are then sampled.
        conditions: `max_new_tokens` (64), `progress`, and the options of `generate` that
            `benchmark` takes.
    """
    workload = prompts if isinstance(prompts, Workload) else Workload(prompts, limit=PROMPTS)
    if isinstance(draft := draft_of(draft), Heads):
        return _estimate_head(target, draft, workload, conditions)
    found = survey(target, {"draft": draft}, workload, **conditions)
    simulator = found.simulator
    candidates = [Candidate(("draft",), (n,)) for n in range(traces.LONGEST_DRAFT + 1)]
    predictions = [simulator.predict(candidate) for candidate in candidates]
    answers = [trace for batch in simulator.batches for trace in batch]
    return Estimate(
        acceptance=traces.agreement_rate(answers, "draft"),
        plain_step_seconds=found.plain_step_seconds,
        draft_step=simulator.prices.drafts["draft"][0],
        widths=list(simulator.prices.target),
        predictions=predictions,
        best_length=_best_length(predictions),
        weight_bytes=timing.weight_bytes(target, draft),
        cache_bytes=found.cache_bytes,
    )


def _estimate_head(
    target: Model, head: Heads, workload: Workload, conditions: dict[str, Any]
) -> Estimate:
    found = survey_head(target, head, workload, **conditions)
    predictions = [found.predict(length) for length in range(len(found.drafting))]
    return Estimate(
        acceptance=found.acceptance,
        plain_step_seconds=found.plain_step_seconds,
        draft_step=found.drafting[1],
        widths=found.widths,
        predictions=predictions,
        best_length=_best_length(predictions),
        weight_bytes=timing.weight_bytes(target, head),
        cache_bytes=found.cache_bytes,
        drafting=found.drafting,
    )


def _best_length(predictions: list[Prediction]) -> int:
    speedups = [prediction.speedup.value for prediction in predictions]
    return next(n for n, s in enumerate(speedups) if s >= _CLOSE_ENOUGH * max(speedups))
