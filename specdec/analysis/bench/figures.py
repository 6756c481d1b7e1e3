"""Sums a benchmark's entries into figures for each method and category."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from specdec.analysis import theory
from specdec.analysis.bench.intervals import Interval, of_totals

PLAIN = "plain"


@dataclasses.dataclass(frozen=True)
class Split:
    """A mean round, in plain decoding steps. Its parts come from passes timed alone.

    Attributes:
        guesses: The mean number of draft tokens that the target verifies.
        checking: The cost of that verification.
        drafting: None unless one model drafts a chain. It is then part of `rest`.
    """

    guesses: float
    checking: float
    drafting: float | None
    total: float

    @property
    def rest(self) -> float:
        return self.total - self.checking - (self.drafting or 0)


@dataclasses.dataclass(frozen=True)
class Warmth:
    """What a method's shared state knew when its prompts came.

    Attributes:
        earlier: The mean number of answers of this run that it had seen.
        repeated: How many of the prompts it had seen answered.
        is_preloaded: Whether it started from a saved memory.
    """

    earlier: float
    repeated: int
    is_preloaded: bool

    def __str__(self) -> str:
        return "warm" if self.earlier or self.is_preloaded else "cold"


@dataclasses.dataclass(frozen=True)
class Figures:
    """One method on a set of prompts. Speeds are totals over totals, without prefill.

    Attributes:
        exact: Whether it keeps the baseline's distribution.
        must_match: Whether it should give the very same tokens, too.
        speedup_with_prefill: Against plain decoding, from the prompt to the last token.
        predicted_speedup: From the acceptance length and the passes' costs, with no overhead.
        speedups: One for each batch.
        tokens_per_round: The acceptance length, which counts the bonus token.
        widths: The target's pass over 0, 1, 2, ... draft tokens, in plain steps.
        draft_step: The draft's pass in plain steps, where `split.drafting` is known.
        logprob: The mean for a token under the baseline, which shows what a lossy method costs.
        native: Whether the target ran on the native kernels, where rounding changes no token.
        head: The kind of trained head that drafted, if any.
        judged: How many answers were compared with a reference in the prompt file.
        correct: How many of those agreed with it.
        cut: How many answers with a reference ended at the limit of tokens or of the context.
        warmth: None for a drafter that learns nothing across requests.
    """

    description: str
    exact: bool
    must_match: bool
    answers: int
    matched: int
    tokens: int
    rounds: int
    drafted: int
    accepted: int
    tokens_per_second: Interval
    speedup: Interval
    speedup_with_prefill: float
    predicted_speedup: float
    speedups: list[float]
    tokens_per_round: float
    acceptance: float | None
    acceptance_by_depth: list[float]
    split: Split
    widths: list[float]
    draft_step: float | None
    first_token_seconds: float
    compile_seconds: float
    weight_bytes: int
    cache_bytes: int
    logprob: float
    native: bool = False
    head: str | None = None
    judged: int = 0
    correct: int = 0
    cut: int = 0
    warmth: Warmth | None = None

    @property
    def accuracy(self) -> float | None:
        """The share of correct answers, or None if the prompts had no references."""
        return self.correct / self.judged if self.judged else None

    @property
    def _faulty(self) -> bool:
        return self.must_match and self.native and self.matched < self.answers


def summarize(names: Iterable[str], entries: Iterable[dict]) -> dict[Any, dict[str, Figures]]:
    """The figures of each method for each category, and under None for all of them."""
    tallies: dict[str | None, dict[str, _Tally]] = {}
    probes = []
    for entry in entries:
        if "probe" in entry:
            probes.append(entry["probe"])
            continue
        for category in (None, entry["category"]):
            group = tallies.setdefault(category, collections.defaultdict(_Tally))
            for name in names:
                group[name].add([turn[name] for turn in entry["turns"]])
    return {
        category: {
            name: tally.figures(group[PLAIN], probes[0][name], *_prices(probes, name))
            for name, tally in group.items()
        }
        for category, group in tallies.items()
    }


class _Tally:
    def __init__(self) -> None:
        self.sums: dict[str, Any] = collections.defaultdict(int)
        self.depths: dict[str, list[int]] = collections.defaultdict(list)
        self.batches: list[tuple[int, float]] = []
        self.turns = self.cache_bytes = 0

    def add(self, turns: list[dict[str, Any]]) -> None:
        for turn in turns:
            self.turns += 1
            self.cache_bytes = max(self.cache_bytes, turn["cache_bytes"])
            for key, value in turn.items():
                if isinstance(value, list):
                    pairs = itertools.zip_longest(self.depths[key], value, fillvalue=0)
                    self.depths[key] = [sum(pair) for pair in pairs]
                else:
                    self.sums[key] += value
        tokens, seconds = (sum(turn[key] for turn in turns) for key in ("tokens", "decode_seconds"))
        self.batches.append((tokens, seconds))

    @property
    def round_seconds(self) -> float:
        return self.sums["decode_seconds"] / self.sums["batch_rounds"]

    @property
    def speed_with_prefill(self) -> float:
        return self.sums["tokens"] / (self.sums["decode_seconds"] + self.sums["prefill_seconds"])

    def figures(
        self, plain: "_Tally", probe: dict[str, Any], widths: list[float], draft_step: float | None
    ) -> Figures:
        sums = self.sums
        offered, accepted = self.depths["offered_by_depth"], self.depths["accepted_by_depth"]
        pairs = [(*own, *base) for own, base in zip(self.batches, plain.batches, strict=True)]
        speedup = of_totals(pairs, _speedup)
        drafted = sums["drafted"] / sums["rounds"]
        split = Split(
            guesses=drafted,
            checking=theory.pass_cost(widths, probe["paid_slots"] or drafted),
            drafting=draft_step and draft_step * drafted,
            total=self.round_seconds / plain.round_seconds,
        )
        warmth = Warmth(sums["earlier"] / sums["answers"], sums["repeated"], sums["preloaded"] > 0)
        return Figures(
            description=probe["description"],
            exact=probe["exact"],
            must_match=probe["exact"] and probe["same_noise"],
            **{key: sums[key] for key in ("answers", "matched", "tokens", "rounds", "drafted")},
            accepted=sum(accepted),
            tokens_per_second=of_totals(self.batches, lambda tokens, seconds: tokens / seconds),
            speedup=Interval(1.0) if self is plain else speedup,
            speedup_with_prefill=self.speed_with_prefill / plain.speed_with_prefill,
            predicted_speedup=speedup.value * split.total / (split.total - split.rest),
            speedups=[_speedup(*pair) for pair in pairs],
            tokens_per_round=sums["tokens"] / sums["rounds"],
            acceptance=sum(accepted) / sum(offered) if offered else None,
            acceptance_by_depth=[a / o for a, o in zip(accepted, offered, strict=True) if o],
            split=split,
            widths=widths,
            draft_step=draft_step,
            first_token_seconds=sums["first_token_seconds"] / self.turns,
            compile_seconds=sums["compile_seconds"],
            weight_bytes=probe["weight_bytes"],
            cache_bytes=self.cache_bytes,
            logprob=sums["logprob"] / sums["tokens"],
            native=probe["paid_slots"] is None,
            head=probe.get("head"),
            judged=sums["judged"],
            correct=sums["correct"],
            cut=sums["cut"],
            warmth=warmth if sums["learns"] else None,
        )


def _prices(probes: list[dict[str, Any]], name: str) -> tuple[list[float], float | None]:
    """The target's passes and the draft's step, as medians in units of each probe's plain step."""

    def median(key: str) -> Any:
        steps = [np.divide(probe[name][key], probe[PLAIN]["pass_seconds"][0]) for probe in probes]
        return np.median(steps, axis=0).tolist()

    return median("pass_seconds"), probes[0][name]["draft_seconds"] and median("draft_seconds")


def _speedup(tokens: Any, seconds: Any, plain_tokens: Any, plain_seconds: Any) -> Any:
    return tokens / seconds / (plain_tokens / plain_seconds)
