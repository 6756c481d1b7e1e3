"""Fair clocks. Whatever is compared takes turns, so that a noisy machine slows all of it alike."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from specdec import clock
from specdec.contracts import Model
from specdec.drafters.adaptive import pass_times
from specdec.errors import SpecdecError
from specdec.pytrees import tree_bytes
from specdec.results import Result
from specdec.runtime.jobs import Job
from specdec.storage import memory

_SLICE_SECONDS = 0.3
_WIDTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)


@dataclasses.dataclass
class Lap:
    """One job's answers and times."""

    prefill_seconds: float
    first_round_seconds: float = 0.0
    decode_seconds: float = 0.0
    results: list[Result] = dataclasses.field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(len(result.tokens) for result in self.results)

    @property
    def rounds(self) -> int:
        return max(result.stats.rounds for result in self.results)


def warm_up(job: Job) -> float:
    """Compiles the job's programs. Returns the seconds."""
    return clock.timed(job.warm_up)[1]


def race(jobs: Mapping[str, Job], *, single_rounds: bool = False) -> dict[str, Lap]:
    """Runs warm jobs in short slices. The one that is furthest behind always goes next.

    Stop strings need `single_rounds`, since the host looks for them between slices.
    """
    if jax.process_count() > 1:
        raise SpecdecError("Each host's clock would pick other slices. Measure on one host.")
    laps = {name: Lap(clock.timed(job.start)[1]) for name, job in jobs.items()}
    played, share = dict.fromkeys(jobs, 0), dict.fromkeys(jobs, 0.0)
    while share:
        name = min(share, key=share.__getitem__)
        job, lap, rounds = jobs[name], laps[name], 1
        if played[name] and not single_rounds:
            rounds = max(1, round(_SLICE_SECONDS * played[name] / lap.decode_seconds))
        lap.decode_seconds += clock.timed(job.advance, rounds)[1]
        lap.first_round_seconds = lap.first_round_seconds or lap.decode_seconds
        played[name] += rounds
        share[name] = sum(x.length for x in job.sequences) / sum(x.budget for x in job.sequences)
        if job.finished:
            lap.results = job.results()
            del share[name]
    return laps


def pass_seconds(
    models: Sequence[tuple[Model, int]], batch: int, repeats: int = 5
) -> list[list[float]]:
    """For each model and its widest pass, the seconds of a pass over 1, 2, ... tokens a row."""
    plans = [(model, [*(w for w in _WIDTHS if w < widest), widest]) for model, widest in models]
    found = pass_times.pass_seconds(plans, batch, repeats)
    return [pass_times.rising_curve(seconds, max(seconds)).tolist() for seconds in found]


def weight_bytes(*parts: Any) -> int:
    """The size of the arrays in `parts`. A shared one counts once."""
    arrays = {id(leaf): leaf for leaf in jax.tree.leaves(parts) if hasattr(leaf, "dtype")}
    return tree_bytes(list(arrays.values()))


def check_room(needed: int) -> None:
    """Refuses a benchmark whose KV caches do not fit in memory together."""
    available = memory.available_bytes()
    if available is not None and needed > available:
        raise SpecdecError(
            f"The methods take turns, so their caches need {needed / 1e9:,.1f} GB at once, and "
            f"{available / 1e9:,.1f} GB is available. Use fewer methods or a lower batch_size."
        )
