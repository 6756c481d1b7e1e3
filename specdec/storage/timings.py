"""Keeps the times of forward passes, so that `auto` need not take them at every launch."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import psutil

from specdec import clock, limits
from specdec.storage import keys, store

_P = ParamSpec("_P")
_T = TypeVar("_T")

_LIFETIME_SECONDS = 24 * 3600
"""A disturbance that cannot be seen from here, such as another virtual machine, ends too."""
_DISTURBED_LIFETIME_SECONDS = 10 * 60
_MOST_OTHER_WORK = 0.15
"""The share of our cores' time that other processes may take from an undisturbed measurement."""


def recall(measure: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """The result of `measure`, now or from a recent launch with arrays of the same shapes."""
    key = _key(measure, (args, kwargs))
    entry = store.read("timings", key) if key else None
    if entry is not None and entry["taken"] <= time.time() < entry["expires"]:
        return entry["result"]
    store.MAY_WORK.clear()
    try:
        watch, others = clock.Stopwatch(), _seconds_of_others()
        result = measure(*args, **kwargs)
        seconds, others = watch.seconds, _seconds_of_others() - others
    finally:
        store.MAY_WORK.set()
    if key:
        is_disturbed = others > _MOST_OTHER_WORK * seconds * len(limits.usable_cores())
        lifetime, now = (
            _DISTURBED_LIFETIME_SECONDS if is_disturbed else _LIFETIME_SECONDS,
            time.time(),
        )
        store.write("timings", key, {"result": result, "taken": now, "expires": now + lifetime})
    return result


def _key(measure: Callable[..., Any], arguments: Any) -> str | None:
    if store.keeps("timings") and keys.is_one_cpu_device():
        leaves, tree = jax.tree.flatten(arguments)
        with contextlib.suppress(keys.NoKeyError):
            # Plain numbers, such as widths, are settings of the measurement.
            values = [
                (keys.describe_array if hasattr(x, "shape") else keys.describe)(x) for x in leaves
            ]
            return keys.key_for(keys.describe(measure), keys.describe_tree(tree), values)
    return None


def _seconds_of_others() -> float:
    """How long our cores have been busy with anything but this process, from some fixed moment."""
    ours = limits.usable_cores()
    times = [each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in ours]
    busy = (
        getattr(each, name, 0) for each in times for name in ("user", "nice", "system", "steal")
    )
    return sum(busy) - time.process_time()
