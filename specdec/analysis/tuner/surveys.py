"""Collects the traces and prices that a simulation needs, in one short run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from specdec.analysis import theory
from specdec.analysis.bench import timing
from specdec.analysis.bench.workload import Workload
from specdec.analysis.tuner import traces
from specdec.analysis.tuner.pilot_run import PilotRun
from specdec.analysis.tuner.simulation import Prices, Simulator
from specdec.contracts import Model, Sampling
from specdec.decoding.decode import make_decoder
from specdec.drafters import DraftModel, Lookup
from specdec.runtime import jobs

_PILOT_LENGTH = 3
_PLAIN_SHARE = 4
_WIDEST_DRAFT_PASS = 8


@dataclasses.dataclass(frozen=True)
class Survey:
    simulator: Simulator
    plain_step_seconds: float
    cache_bytes: int


def survey(
    target: Model,
    drafts: Mapping[Any, Model],
    workload: Workload,
    **conditions: Any,
) -> Survey:
    """Writes the target's answers speculatively, and has every draft read them.

    That pilot run takes turns with a few plain steps. What its rounds cost beyond their passes is
    added to the price of every pass of a draft.
    """
    run = PilotRun(target, workload, **conditions)
    sampling, max_new_tokens = run.sampling, run.max_new_tokens
    for draft in drafts.values():
        make_decoder(target, DraftModel(draft))
    smallest = min(drafts, key=lambda key: timing.weight_bytes(drafts[key]), default=None)
    pilot = DraftModel(drafts[smallest], length=_PILOT_LENGTH) if drafts else Lookup()
    runs: dict[str, dict[str, Any]] = {
        "plain": {"max_new_tokens": -(-max_new_tokens // _PLAIN_SHARE)},
        "pilot": {"drafter": pilot},
    }

    batches, laps, cache_bytes = [], [], 0
    for options in run.batches():
        planned = {name: next(jobs.plan(**options | own)) for name, own in runs.items()}
        for job in planned.values():
            job.warm_up()
        cache_bytes = max(cache_bytes, planned["pilot"].nbytes)
        laps.append(timing.race(planned, single_rounds=bool(run.stop)))
        batches.append(
            [
                traces.record(target, drafts, answer, sampling or Sampling(), max_new_tokens)
                for answer in laps[-1]["pilot"].results
            ]
        )

    models = [
        (target, traces.LONGEST_DRAFT + 1),
        *((d, _WIDEST_DRAFT_PASS) for d in drafts.values()),
    ]
    seconds = timing.pass_seconds(models, run.batch_size)
    widths, *others = (np.array(curve) / seconds[0][0] for curve in seconds)
    curves = dict(zip(drafts, others, strict=True))
    step = float(np.median([lap["plain"].decode_seconds / lap["plain"].rounds for lap in laps]))
    skips = target.skips_dead_tokens
    extra = _overhead(laps, widths.tolist(), curves[smallest][0], skips) if drafts else 0.0
    prices = Prices(
        widths.tolist(),
        {key: (curve + extra).tolist() for key, curve in curves.items()},
        skips,
    )
    return Survey(Simulator(batches, prices), step, cache_bytes)


def _overhead(
    laps: list[dict[str, timing.Lap]], widths: list[float], draft_step: float, skips_dead: bool
) -> float:
    """What the pilot paid for a draft token, beyond the passes. A median ignores noisy batches."""
    extras, weights = [], []
    for lap in laps:
        plain, pilot = lap["plain"], lap["pilot"]
        longest = max((result.stats for result in pilot.results), key=lambda stats: stats.rounds)
        if drafted := longest.drafted / longest.rounds:
            cost = pilot.decode_seconds / pilot.rounds / (plain.decode_seconds / plain.rounds)
            verified = drafted if skips_dead else _PILOT_LENGTH
            extras.append((cost - theory.pass_cost(widths, verified)) / drafted - draft_step)
            weights.append(pilot.rounds)
    # Noise must not make drafting look free.
    return max(float(np.median(np.repeat(extras, weights))), -draft_step / 2) if extras else 0.0
