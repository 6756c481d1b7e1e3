"""Fair clocks. Whatever is compared takes turns, so that a noisy machine slows all of it alike."""

import dataclasses
import math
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
from specdec.runtime.phases import Phases
from specdec.storage import memory

_SLICE_SECONDS = 0.3
_WIDTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32)


@dataclasses.dataclass
class Lap:
    """One job's answers and times.

    Attributes:
        first_token_seconds: The mean from a prompt's turn to be prefilled until its first token.
        phases: Those of the rounds that were clocked.
    """

    prefill_seconds: float = 0.0
    first_round_seconds: float = 0.0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0
    results: list[Result] = dataclasses.field(default_factory=list)
    rounds: int = 0
    phases: list[Phases] = dataclasses.field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(len(result.tokens) for result in self.results)


def race(
    jobs: Mapping[str, Job], *, single_rounds: bool = False, clocked: bool = False
) -> dict[str, Lap]:
    """Runs warm jobs in short slices. The one that is furthest behind always goes next.

    Stop strings need `single_rounds`, since the host looks for them between slices. With
    `clocked`, about one round to a slice has its phases clocked.
    """
    if jax.process_count() > 1:
        raise SpecdecError("Each host's clock would pick other slices. Measure on one host.")
    laps = {name: Lap() for name in jobs}
    share, due = dict.fromkeys(jobs, 0.0), dict.fromkeys(jobs, 0.0 if clocked else math.inf)
    while share:
        name = min(share, key=share.__getitem__)
        job, lap = jobs[name], laps[name]
        prefill = clock.timed(job.start)[1] if job.is_waiting else 0.0
        if (entered := job.newcomers) or lap.decode_seconds < due[name]:
            pace = 0 if entered or single_rounds else job.rounds / lap.decode_seconds
            seconds = clock.timed(job.advance, max(1, round(_SLICE_SECONDS * pace)))[1]
        else:
            phases, seconds = clock.timed(job.clock_round)
            lap.phases += [phases] if phases else []
            due[name] = lap.decode_seconds + seconds + _SLICE_SECONDS / 2
        lap.prefill_seconds += prefill
        lap.decode_seconds += seconds
        lap.first_round_seconds = lap.first_round_seconds or seconds
        lap.first_token_seconds += (prefill + seconds) * entered / len(job.sequences)
        share[name] = sum(x.length for x in job.sequences) / sum(x.budget for x in job.sequences)
        if job.finished:
            lap.results, lap.rounds = job.results(), job.rounds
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
