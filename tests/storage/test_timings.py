"""The times of forward passes, kept from one launch to the next."""

import itertools
import time

import jax
import pytest

import specdec.limits
from specdec.drafters import Costs
from specdec.drafters.adaptive import pass_times
from specdec.storage import environment, store, timings


@pytest.fixture
def is_timed(monkeypatch):
    """Measures costs without running a pass, and says whether that took any reading."""
    readings = []

    def timer(*_, **__):
        assert not store.MAY_WORK.is_set()
        return lambda width: readings.append(width) or 1 + width / 16

    def measure(*args, **kwargs):
        readings.clear()
        measure.costs = Costs.measure(*args, **kwargs)
        return bool(readings)

    monkeypatch.setattr(pass_times, "PassTimer", timer)
    monkeypatch.setattr(timings, "_seconds_of_others", lambda: 0.0)
    return measure


def test_costs_are_timed_once_for_models_of_the_same_shapes(is_timed, target, draft):
    assert is_timed(target, draft)
    first = is_timed.costs
    assert not is_timed(jax.tree.map(jax.device_get, target), draft)
    assert is_timed.costs.widths.tolist() == first.widths.tolist()
    assert is_timed.costs.draft_step == first.draft_step > 0


def test_another_format_batch_or_machine_is_timed_afresh(is_timed, target, draft, monkeypatch):
    assert is_timed(target) and is_timed(draft) and is_timed(target, batch_size=2)
    monkeypatch.setattr(specdec.limits, "usable_cores", lambda: set(range(999)))
    uncached = environment.compiling_environment.__wrapped__
    monkeypatch.setattr(environment, "compiling_environment", uncached)
    assert is_timed(target)


@pytest.mark.parametrize(
    ("others", "minutes", "expired"),
    [(0, 60, False), (0, 25 * 60, True), (0, -60, True), (1000, 5, False), (1000, 15, True)],
)
def test_timings_expire_and_disturbed_ones_soon(
    others, minutes, expired, is_timed, target, monkeypatch
):
    monkeypatch.setattr(timings, "_seconds_of_others", itertools.count(0, others).__next__)
    is_timed(target)
    later = time.time() + 60 * minutes
    monkeypatch.setattr(time, "time", lambda: later)
    assert is_timed(target) == expired


def test_the_library_keeps_nothing(is_timed, target, cache, monkeypatch):
    monkeypatch.setattr(store, "_allowed", set())
    assert is_timed(target) and is_timed(target) and not cache.exists()
