import numpy as np
import pytest

from specdec import SpecdecError
from specdec.analysis import theory
from specdec.analysis.bench.intervals import of_totals


@pytest.mark.parametrize(
    ("acceptance", "length", "operations", "speedup"),
    [(0.6, 2, 1.53, 1.96), (0.7, 3, 1.58, 2.53), (0.8, 5, 1.63, 3.69), (0.9, 10, 1.60, 6.86)],
)
def test_table_1_of_leviathan(acceptance, length, operations, speedup):
    assert theory.extra_arithmetic(acceptance, length) == pytest.approx(operations, abs=0.006)
    assert theory.speedup(acceptance, length) == pytest.approx(speedup, abs=0.006)


def test_drafting_pays_exactly_when_acceptance_exceeds_its_cost():
    assert theory.best_length(0.29, 0.3) == 0
    assert theory.best_length(0.31, 0.3) == 1
    assert theory.break_even(1, 0.3) == pytest.approx(0.3)
    assert theory.break_even(2, 1.5) is None


def test_costly_checking_shortens_the_draft():
    assert theory.best_length(0.8, 0.02) > 8
    assert theory.best_length(0.8, 0.02, [1, 1, 1, 2]) == 2
    assert theory.speedup(1, 7, 0, [1, 1, 1, 2]) == 2


def test_bad_values_are_refused():
    with pytest.raises(SpecdecError, match="acceptance"):
        theory.speedup(float("nan"), 3)


def test_intervals_cover_the_truth_about_95_times_in_100():
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        tokens = rng.integers(40, 100, 8)
        samples = np.stack([tokens, tokens * rng.uniform(0.05, 0.15, 8)], 1)
        interval = of_totals(samples, lambda count, seconds: count / seconds)
        covered.append(interval.low < 10 < interval.high)
    assert 0.91 < np.mean(covered) < 0.98
