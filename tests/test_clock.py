"""The timer, on a clock that the test moves."""

import functools
import itertools
import types

from specdec import clock


def test_a_timing_lasts_until_the_result_is_ready(monkeypatch):
    now = [10.0]
    frozen = types.SimpleNamespace(perf_counter=lambda: now[0], process_time=lambda: 0)
    monkeypatch.setattr(clock, "time", frozen)

    class Pending:
        def block_until_ready(self):
            now[0] += 2

    def work(seconds):
        now[0] += seconds
        return {"leaf": Pending()}

    result, seconds = clock.timed(work, seconds=1)
    assert list(result) == ["leaf"] and seconds == 3


def test_trials_take_turns_and_the_first_sweep_does_not_count():
    def trials():
        return dict.fromkeys("ab", functools.partial(next, itertools.count()))

    assert clock.take_turns(trials(), 2) == {"a": [2, 4], "b": [3, 5]}
    assert clock.medians(trials(), 3, warm_up=False) == {"a": 2, "b": 3}
