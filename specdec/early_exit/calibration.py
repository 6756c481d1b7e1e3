"""Finds how early a model may exit within a tolerance: Learn then Test, as in CALM."""

import dataclasses
import difflib
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from specdec.api import generate
from specdec.early_exit.model import EarlyExit
from specdec.early_exit.policies import NEVER
from specdec.errors import SpecdecError, check_number, check_type
from specdec.prompting import inputs
from specdec.results import Result
from specdec.runtime.request import check_options

THRESHOLDS = (0.999, 0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)


@dataclasses.dataclass(frozen=True)
class Trial:
    """A threshold, its mean loss, and the p-value of "its expected loss is above the tolerance"."""

    threshold: float
    loss: float
    p_value: float


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The model with the lowest threshold that passed. If none did, it never exits."""

    model: EarlyExit
    threshold: float
    trials: list[Trial]


def token_distance(result: Result, reference: Result) -> float:
    """The share of two answers' tokens that lie outside their common runs."""
    return 1 - difflib.SequenceMatcher(None, result.tokens, reference.tokens, False).ratio()


def calibrate(
    model: EarlyExit,
    prompts: Sequence[inputs.Prompt],
    tolerance: float,
    *,
    risk: float = 0.05,
    distance: Callable[[Result, Result], float] = token_distance,
    thresholds: Sequence[float] = THRESHOLDS,
    **options: Any,
) -> Calibration:
    """Lowers the policy's threshold for as long as the answers provably stay near the full model's.

    With probability `1 - risk`, the expected `distance` is then at most `tolerance`, for prompts
    that are drawn as these were.

    Args:
        model: Its policy must have a `threshold`, whose value does not matter.
        prompts: Independent samples of the real ones. A tolerance and a risk of 0.05 take 59.
        tolerance: The largest expected distance.
        risk: The probability that an unlucky sample breaks the promise.
        distance: From 0 to 1, between an answer and the full model's for the same seed.
        thresholds: Those to try. The highest goes first.
        options: Those of `generate`, as they will be in use.
    """
    if not isinstance(model, EarlyExit) or not hasattr(model.policy, "threshold"):
        raise SpecdecError("calibrate needs an EarlyExit whose policy has a threshold, like Calm.")
    listed, policy = inputs.as_list(prompts)[0], model.policy
    check_sample(len(listed), tolerance, risk)
    check_type("thresholds", thresholds, Collection, "a list of numbers")
    check_type("distance", distance, Callable, "a function of two results")
    check_options("calibrate", options)
    for threshold in thresholds:
        check_number("A threshold", threshold, 0)
    options["seed"] = inputs.seeds_for(options.get("seed"), len(listed))
    references = generate(model.model, listed, **options)

    def at(threshold: float) -> EarlyExit:
        return dataclasses.replace(model, policy=dataclasses.replace(policy, threshold=threshold))  # type: ignore[type-var]

    def losses(threshold: float) -> Iterable[float]:
        return map(distance, generate(at(threshold), listed, **options), references)

    threshold, trials = lowest_safe(losses, thresholds, tolerance, risk)
    if threshold == NEVER:
        warnings.warn(
            f"No threshold was shown to stay within a tolerance of {tolerance}, so this model "
            "never exits. Use more prompts, a larger tolerance, or a model trained to exit.",
            stacklevel=2,
        )
    return Calibration(at(threshold), threshold, trials)


def check_sample(count: int, tolerance: float, risk: float) -> None:
    """Refuses a sample that could not pass even without any loss."""
    check_number("tolerance", tolerance, 1e-9, 1 - 1e-9)
    check_number("risk", risk, 1e-12, 0.5)
    if count < (needed := math.ceil(math.log(risk) / math.log1p(-tolerance))):
        raise SpecdecError(
            f"A tolerance of {tolerance} at a risk of {risk} needs at least {needed:,} prompts, "
            f"and there are {count:,}. Add prompts, or raise the tolerance."
        )


def lowest_safe(
    losses: Callable[[float], Iterable[float]],
    thresholds: Sequence[float],
    tolerance: float,
    risk: float,
) -> tuple[float, list[Trial]]:
    """Tests in a fixed order and stops at the first failure, so `risk` covers all the tests."""
    chosen, trials = NEVER, []
    for threshold in sorted(map(float, thresholds), reverse=True):
        sample = np.fromiter(losses(threshold), float)
        if not ((sample >= 0) & (sample <= 1)).all():
            raise SpecdecError("The promise needs distances from 0 to 1. Scale or clip yours.")
        trials.append(Trial(threshold, float(sample.mean()), _p_value(sample, tolerance)))
        if trials[-1].p_value > risk:
            break
        chosen = threshold
    return chosen, trials


def _p_value(sample: np.ndarray, tolerance: float) -> float:
    """The Hoeffding-Bentkus bound (Angelopoulos et al., arXiv 2110.01052)."""
    from scipy import special  # Slow to import.

    count, mean = len(sample), min(sample.mean(), tolerance)
    divergence = special.rel_entr([mean, 1 - mean], [tolerance, 1 - tolerance]).sum()
    bentkus = math.e * special.bdtr(math.ceil(sample.sum()), count, tolerance)
    return float(min(math.exp(-count * divergence), bentkus))
