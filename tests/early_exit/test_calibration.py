import numpy as np
import pytest
from scipy import stats

import specdec
from specdec import SpecdecError
from specdec.early_exit import Calm, EarlyExit, Ponder
from specdec.early_exit.calibration import lowest_safe, token_distance
from tests.early_exit import tiny
from tests.early_exit.tiny import EXITS, MODEL

EXITING = EarlyExit(MODEL, Calm(), EXITS, queue=3)


def test_the_promise_holds_in_simulation():
    rng, thresholds, runs = np.random.default_rng(0), np.linspace(0.7, 1, 16), 400
    tolerance, risk, broken, naive, chosen = 0.15, 0.1, 0, 0, []
    for _ in range(runs):
        hardness = rng.random(200)  # So the expected loss at a threshold is 1 less that threshold.
        chosen.append(lowest_safe(lambda t, h=hardness: h > t, thresholds, tolerance, risk)[0])
        broken += 1 - chosen[-1] > tolerance
        naive += 1 - min(t for t in thresholds if (hardness > t).mean() <= tolerance) > tolerance
    assert broken <= stats.binom.ppf(0.9999, runs, risk) < naive
    assert np.median(chosen) < 0.95


def test_calibration_stops_before_the_first_threshold_that_fails():
    prompts = np.random.default_rng(0).integers(0, 32, (16, 3)).tolist()
    options = dict(batch_size=4, max_new_tokens=24)
    found = specdec.calibrate(EXITING, prompts, 0.2, thresholds=[0, 1.5, 0.01, 1.2], **options)
    assert [trial.threshold for trial in found.trials] == [1.5, 1.2, 0.01]
    assert found.threshold == found.model.policy.threshold == 1.2
    assert found.trials[0].p_value == pytest.approx(0.8**16) and found.trials[2].loss > 0.2
    with pytest.warns(UserWarning, match="never exits"):
        model = specdec.calibrate(EXITING, prompts, 0.2, thresholds=[0], **options).model
    assert not any(map(token_distance, tiny.run(model), tiny.run(MODEL)))


def test_what_cannot_be_promised_is_refused():
    with pytest.raises(SpecdecError, match="at least 59 prompts, and there are 58"):
        specdec.calibrate(EXITING, [[1]] * 58, 0.05)
    with pytest.raises(SpecdecError, match="has a threshold"):
        specdec.calibrate(EarlyExit(MODEL, Ponder(), heads=tiny.heads("halting")), [[1]], 0.9)
    with pytest.raises(SpecdecError, match="from 0 to 1"):
        lowest_safe(lambda _: [0, 2], [0.5], 0.5, 0.5)
