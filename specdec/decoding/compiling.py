"""Watches JAX compile: says when a wait is compilation, and bounds the programs that are kept."""

import contextlib
import gc
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from specdec.decoding.notices import say
from specdec.storage import programs

_EVENTS = "/jax/core/compile/"
_PATIENCE_SECONDS = 1.5
_REPEAT_SECONDS = 30.0
_MOST_MAPPINGS = 65_530  # Linux's default. A higher limit is not used up, since memory goes too.


class _Watch(threading.local):
    """One thread's compilation. Tracing, lowering and compiling are events, and they nest."""

    is_announced = False
    depth = 0
    timer: threading.Timer | None = None
    began = ended = -math.inf


class _Process:
    said = -math.inf
    has_compiled = False
    programs = 0
    mappings_left_over = 0
    clearings = 0


_watch, _process = _Watch(), _Process()


@contextlib.contextmanager
def announced() -> Iterator[None]:
    """Within this, a long compilation is announced while it runs."""
    outer, _watch.is_announced = _watch.is_announced, True
    try:
        yield
    finally:
        _watch.is_announced = outer


def make_room() -> None:
    """Drops JAX's compiled programs once they take half of the memory mappings that were free.

    A program for the CPU takes hundreds of mappings, and XLA aborts when there are none left.
    """
    if not (_process.has_compiled or _process.programs != programs.count()) or _watch.depth:
        return
    _process.has_compiled, _process.programs = False, programs.count()
    with contextlib.suppress(OSError):  # Only Linux has these files, and this limit.
        limit = min(int(Path("/proc/sys/vm/max_map_count").read_bytes()), _MOST_MAPPINGS)
        if _mappings() > (limit + _process.mappings_left_over) // 2:
            jax.clear_caches()
            programs.clear()
            gc.collect()
            _process.mappings_left_over = _mappings()
            _process.clearings += 1


def clearings() -> int:
    """How often programs have been dropped. Whoever times programs must then warm them up again."""
    return _process.clearings


def _mappings() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def _began(event: str, *_: Any, **__: Any) -> None:
    if not event.startswith(_EVENTS):
        return
    _watch.depth += 1
    if _watch.depth == 1 and _watch.is_announced:
        now = time.monotonic()
        # Steps that follow each other closely are one wait.
        if now - _watch.ended > _PATIENCE_SECONDS / 3:
            _watch.began = now
        _watch.timer = threading.Timer(_watch.began + _PATIENCE_SECONDS - now, _announce)
        _watch.timer.daemon = True
        _watch.timer.start()


def _ended(event: str, *_: Any, **__: Any) -> None:
    if not event.startswith(_EVENTS):
        return
    _process.has_compiled |= "backend_compile" in event
    _watch.depth = max(_watch.depth - 1, 0)
    if _watch.depth == 0 and _watch.timer is not None:
        _watch.timer.cancel()
        _watch.timer, _watch.ended = None, time.monotonic()


def _announce() -> None:
    if time.monotonic() - _process.said > _REPEAT_SECONDS:
        _process.said = time.monotonic()
        say("Compiling for this model and these sizes. That is done once, and can take a minute.")


jax.monitoring.register_scalar_listener(_began)
jax.monitoring.register_event_duration_secs_listener(_ended)
