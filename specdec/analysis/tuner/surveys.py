"""Collects the traces and prices that a simulation needs, in one short run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specdec.analysis import theory
from specdec.analysis.bench import timing
from specdec.analysis.bench.benchmarking import Progress
from specdec.analysis.bench.workload import Workload
from specdec.analysis.tuner import traces
from specdec.analysis.tuner.simulation import Prices, Simulator
from specdec.contracts import Model, Sampling
from specdec.decoding.decode import make_decoder
from specdec.drafters import DraftModel, Lookup
from specdec.errors import SpecdecError, check_integer
from specdec.runtime import inputs, scheduling

MOST_PROMPTS = 256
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
) -> Survey:
    """Writes the target's answers speculatively, and has every draft read them.

    That pilot run takes turns with a few plain steps. What its rounds cost beyond their passes is
    added to the price of every pass of a draft.
    """
    check_conditions(target, workload, max_new_tokens, batch_size, chat, chat_options)
    sampling = inputs.sampling_for(target, sampling)
    for draft in drafts.values():
        make_decoder(target, DraftModel(draft), None, sampling)
    smallest = min(drafts, key=lambda key: timing.weight_bytes(drafts[key]), default=None)
    pilot = DraftModel(drafts[smallest], length=_PILOT_LENGTH) if drafts else Lookup()
    options: dict[str, Any] = {
        "sampling": sampling,
        "stop": stop,
        "chat": chat,
        "chat_options": chat_options,
        "eos_ids": eos_ids,
        "skip_special_tokens": skip_special_tokens,
        "batch_size": batch_size,
    }
    runs = {"plain": (None, -(-max_new_tokens // _PLAIN_SHARE)), "pilot": (pilot, max_new_tokens)}

    batches, laps, cache_bytes = [], [], 0
    count = -(-len(workload) // batch_size)
    for index, questions in enumerate(workload.batches(batch_size)):
        progress("Recording", index, count)
        prompts = [question.prompt for question in questions]
        options["seed"] = inputs.seeds_for(seed, len(prompts), index * batch_size)
        planned = {
            name: next(
                scheduling.plan(target, prompts, drafter=drafter, max_new_tokens=n, **options)
            )
            for name, (drafter, n) in runs.items()
        }
        for job in planned.values():
            timing.warm_up(job)
        cache_bytes = max(cache_bytes, timing.state_bytes(planned["pilot"]))
        laps.append(timing.race(planned, single_rounds=bool(stop)))
        batches.append(
            [
                traces.record(target, drafts, answer, sampling or Sampling(), max_new_tokens)
                for answer in laps[-1]["pilot"].results
            ]
        )

    progress("Timing single passes", count, count)
    models = [
        (target, traces.LONGEST_DRAFT + 1),
        *((d, _WIDEST_DRAFT_PASS) for d in drafts.values()),
    ]
    seconds = timing.pass_seconds(models, batch_size)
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


def check_conditions(
    target: Model,
    workload: Workload,
    max_new_tokens: int,
    batch_size: int,
    chat: bool,
    chat_options: Mapping[str, Any] | None,
) -> None:
    """Refuses bad settings and prompts before anything is timed."""
    check_integer("max_new_tokens", max_new_tokens, 2)
    check_integer("batch_size", batch_size, 1)
    if len(workload) > MOST_PROMPTS:
        raise SpecdecError(
            f"{len(workload):,} prompts are too many to simulate. Sample at most {MOST_PROMPTS}, "
            "with limit or per_category."
        )
    for question in workload:
        inputs.encode(target, question.prompt, chat, f"Prompt {question.id}", chat_options)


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
