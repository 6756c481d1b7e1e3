"""Sums a benchmark's entries into figures for each method and category."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from specdec.analysis import theory
from specdec.analysis.bench import answers
from specdec.analysis.bench.intervals import Interval, of_totals

PLAIN = "plain"


@dataclasses.dataclass(frozen=True)
class Split:
    """A mean round, in plain decoding steps.

    Attributes:
        guesses: The mean number of draft tokens that the target verifies.
        checking: The cost of that verification.
        drafting: The cost of proposing. An estimate has it only where one model drafts a chain.
            Otherwise it is None, and part of `rest`.
        clocked: The number of real rounds whose phases were clocked for these parts. With none,
            they are estimates from passes timed alone.
    """

    guesses: float
    checking: float
    drafting: float | None
    total: float
    clocked: int = 0

    @property
    def rest(self) -> float:
        return max(self.total - self.checking - (self.drafting or 0), 0.0)


@dataclasses.dataclass(frozen=True)
class Stretch:
    """The rounds that started from position `first` to `last` of their answers, counted from 1."""

    first: int
    last: int
    tokens: int
    rounds: int

    @property
    def name(self) -> str:
        return f"{self.first}-{self.last}"

    @property
    def acceptance_length(self) -> float:
        return self.tokens / self.rounds if self.rounds else math.nan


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
        draft_step: The draft's pass in plain steps, where one model drafts a chain.
        logprob: The mean for a token under the baseline, which shows what a lossy method costs.
        native: Whether the target ran on the native kernels, where rounding changes no token.
        head: The kind of trained head that drafted, if any.
        judged: How many answers were compared with a reference in the prompt file.
        correct: How many of those agreed with it.
        cut: How many answers with a reference ended at the limit of tokens or of the context.
        warmth: None for a drafter that learns nothing across requests.
        acceptance_length: `tokens_per_round`, with its interval over prompts.
        offered_by_depth: How often depth 1, 2, ... was reached and had a draft token.
        accepted_by_depth: How often that token was accepted.
        by_position: The acceptance length along the answers.
        mean_rows: How many rows were decoding, in a mean round.
        drafts: The names of the models that drafted.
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
    acceptance_length: Interval = Interval(1.0)  # noqa: RUF009  It is frozen.
    offered_by_depth: list[int] = dataclasses.field(default_factory=list)
    accepted_by_depth: list[int] = dataclasses.field(default_factory=list)
    by_position: list[Stretch] = dataclasses.field(default_factory=list)
    mean_rows: float = 1.0
    drafts: tuple[str, ...] = ()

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
    for batch, entry in enumerate(entries):
        if "probe" in entry:
            probes.append(entry["probe"])
        for turn, name in itertools.product(entry.get("turns", ()), names):
            for row in _with_times(turn[name]):
                for category in (None, row["category"]):
                    group = tallies.setdefault(category, collections.defaultdict(_Tally))
                    group[name].add(batch, row)
    return {
        category: {
            name: tally.figures(group[PLAIN], probes[0][name], *_prices(probes, name))
            for name, tally in group.items()
        }
        for category, group in tallies.items()
    }


def _with_times(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A batch's answers, each with its part of the batch's times."""
    rows, phases = batch["rows"], np.reshape(batch["phases"], (-1, 3))
    for row in rows:
        by_rounds, by_prompt, equally = (
            row[key] / sum(each[key] for each in rows)
            for key in ("rounds", "prompt_tokens", "answers")
        )
        yield row | {
            **answers.by_position(row.get("from_drafter", "")),
            **{key: batch[key] * by_rounds for key in ("decode_seconds", "batch_rounds")},
            **{key: batch[key] * equally for key in ("first_token_seconds", "compile_seconds")},
            "prefill_seconds": batch["prefill_seconds"] * by_prompt,
            "cache_bytes": batch["cache_bytes"],
            "turns": equally,
            "clocked": len(phases) * by_rounds,
            "seconds_by_phase": (phases.sum(0) * by_rounds).tolist(),
        }


class _Tally:
    def __init__(self) -> None:
        self.sums: dict[str, Any] = collections.defaultdict(int)
        self.lists: dict[str, list[Any]] = collections.defaultdict(list)
        self.batches: dict[int, Any] = collections.defaultdict(int)
        """The tokens and seconds of each."""
        self.prompts: dict[tuple[int, str], Any] = collections.defaultdict(int)
        """The tokens and rounds of each, over its turns."""
        self.cache_bytes = 0

    def add(self, batch: int, row: dict[str, Any]) -> None:
        self.cache_bytes = max(self.cache_bytes, row["cache_bytes"])
        for key, value in row.items():
            if "_by_" in key:
                pairs = itertools.zip_longest(self.lists[key], value, fillvalue=0)
                self.lists[key] = [sum(pair) for pair in pairs]
            elif isinstance(value, int | float):
                self.sums[key] += value
        self.batches[batch] += np.array([row["tokens"], row["decode_seconds"]])
        self.prompts[batch, row["id"]] += np.array([row["tokens"], row["rounds"]])

    @property
    def round_seconds(self) -> float:
        return self.sums["decode_seconds"] / self.sums["batch_rounds"]

    @property
    def speed_with_prefill(self) -> float:
        return self.sums["tokens"] / (self.sums["decode_seconds"] + self.sums["prefill_seconds"])

    def figures(
        self, plain: "_Tally", probe: dict[str, Any], widths: list[float], draft_step: float | None
    ) -> Figures:
        sums, lists = self.sums, self.lists
        offered, accepted = lists["offered_by_depth"], lists["accepted_by_depth"]
        pairs = [(*own.tolist(), *plain.batches[key].tolist()) for key, own in self.batches.items()]
        speedup = of_totals(pairs, _speedup)
        drafted, total = sums["drafted"] / sums["rounds"], self.round_seconds / plain.round_seconds
        checking = theory.pass_cost(widths, probe["paid_slots"] or drafted)
        drafting = draft_step and draft_step * drafted
        passes = checking + (drafting or 0)
        if sums["clocked"]:
            draft, verify, rest = lists["seconds_by_phase"]
            scale = total / (draft + verify + rest)
            split = Split(
                drafted, verify * scale, draft * scale, total, round(sums["clocked"]) or 1
            )
        else:
            scale = min(total / passes, 1)  # The parts cannot have cost more than the whole.
            split = Split(drafted, checking * scale, drafting and drafting * scale, total)
        places = enumerate(zip(lists["tokens_by_place"], lists["rounds_by_place"], strict=True))
        length = of_totals([*self.prompts.values()], np.divide)
        warmth = Warmth(sums["earlier"] / sums["answers"], sums["repeated"], sums["preloaded"] > 0)
        return Figures(
            description=probe["description"],
            exact=probe["exact"],
            must_match=probe["exact"] and probe["same_noise"],
            **{key: sums[key] for key in ("answers", "matched", "tokens", "rounds", "drafted")},
            accepted=sum(accepted),
            tokens_per_second=of_totals([*self.batches.values()], np.divide),
            speedup=Interval(1.0) if self is plain else speedup,
            speedup_with_prefill=self.speed_with_prefill / plain.speed_with_prefill,
            predicted_speedup=speedup.value * total / passes,
            speedups=[_speedup(*pair) for pair in pairs],
            tokens_per_round=length.value,
            acceptance=sum(accepted) / sum(offered) if offered else None,
            acceptance_by_depth=[a / o for a, o in zip(accepted, offered, strict=True) if o],
            split=split,
            widths=widths,
            draft_step=draft_step,
            first_token_seconds=sums["first_token_seconds"] / sums["turns"],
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
            acceptance_length=Interval(1.0) if self is plain else length,
            offered_by_depth=offered,
            accepted_by_depth=accepted,
            by_position=[Stretch(*answers.stretch(place), *counts) for place, counts in places],
            mean_rows=sums["rounds"] / sums["batch_rounds"],
            drafts=tuple(probe.get("drafts", ())),
        )


def _prices(probes: list[dict[str, Any]], name: str) -> tuple[list[float], float | None]:
    """The target's passes and the draft's step, as medians in units of each probe's plain step."""

    def median(key: str) -> Any:
        steps = [np.divide(probe[name][key], probe[PLAIN]["pass_seconds"][0]) for probe in probes]
        return np.median(steps, axis=0).tolist()

    return median("pass_seconds"), probes[0][name]["draft_seconds"] and median("draft_seconds")


def _speedup(tokens: Any, seconds: Any, plain_tokens: Any, plain_seconds: Any) -> Any:
    return tokens / seconds / (plain_tokens / plain_seconds)
