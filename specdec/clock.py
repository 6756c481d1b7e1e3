"""The timer behind every measured figure. Importing it loads no JAX."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

_T = TypeVar("_T")
_Key = TypeVar("_Key")


class Stopwatch:
    """Runs from when it is made. It suits moments within a stream; `timed` suits a call."""

    def __init__(self) -> None:
        self._began, self._cpu_began = time.perf_counter(), time.process_time()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @property
    def cpu_seconds(self) -> float:
        """Of all the process's threads."""
        return time.process_time() - self._cpu_began


def timed(work: Callable[..., _T], /, *arguments: object, **options: object) -> tuple[_T, float]:
    """The result of a call, and its seconds until the devices have finished all of that result."""
    import jax

    watch = Stopwatch()
    return jax.block_until_ready(work(*arguments, **options)), watch.seconds


def take_turns(
    trials: Mapping[_Key, Callable[[], _T]], repeats: int, *, warm_up: bool = True
) -> dict[_Key, list[_T]]:
    """Each trial's `repeats` readings, taken in whole sweeps so that a slow spell hits all alike.

    With `warm_up`, one more sweep comes first, which compiles and does not count.
    """
    sweeps = [{key: trial() for key, trial in trials.items()} for _ in range(warm_up + repeats)]
    return {key: [sweep[key] for sweep in sweeps[warm_up:]] for key in trials}


def medians(
    trials: Mapping[_Key, Callable[[], float]], repeats: int, *, warm_up: bool = True
) -> dict[_Key, float]:
    """The median of each trial's readings in `take_turns`."""
    readings = take_turns(trials, repeats, warm_up=warm_up)
    return {key: statistics.median(each) for key, each in readings.items()}
