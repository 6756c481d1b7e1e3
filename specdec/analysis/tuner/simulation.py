"""Replays rounds over traces and prices them, so that a set-up is scored without running it.

A trace keeps the runs of easy and hard tokens that a single acceptance rate loses. What is accepted
from a fixed-length draft is replayed exactly. After a rejected draft token a drafter leaves the
recorded text, and its tokens at the same positions of that text stand in for the unknown ones.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from specdec.analysis.bench.intervals import Interval, of_totals
from specdec.analysis.tuner.traces import Choices, Trace, prefix_length
from specdec.drafters import DraftTree, Lookup


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A set-up that can be simulated. With no field set, it is plain decoding.

    Attributes:
        drafts: Keys of draft models, largest first. Each drafts for the one before it.
        lengths: One for each draft. With no drafts, one length means lookup alone.
        nodes: Makes the only draft grow a tree of this size.
        confidence: The first draft stops after a lower estimated acceptance probability.
        lookup: Lookup drafts for the last draft.
    """

    drafts: tuple[Any, ...] = ()
    lengths: tuple[int, ...] = ()
    nodes: int | None = None
    confidence: float | None = None
    lookup: bool = False


@dataclasses.dataclass(frozen=True)
class Prices:
    """Passes over 0, 1, 2, ... draft tokens, in plain decoding steps.

    Attributes:
        skips_empty_slots: Whether a proposal costs by its tokens, and not by its static size.
    """

    target: Sequence[float]
    drafts: Mapping[Any, Sequence[float]]
    skips_empty_slots: bool = True

    def of_pass(self, curve: Sequence[float], count: int, slots: int) -> float:
        paid = count if self.skips_empty_slots else slots
        return curve[paid] if paid < len(curve) else curve[-1] * (paid + 1) / len(curve)


@dataclasses.dataclass(frozen=True)
class Prediction:
    speedup: Interval
    tokens_per_round: float


class _Node(NamedTuple):
    value: float
    """The estimated probability that its whole path is accepted."""
    step: float
    right: bool


@dataclasses.dataclass(frozen=True)
class Simulator:
    """The answers of each batch, and what passes cost at that batch size."""

    batches: Sequence[Sequence[Trace]]
    prices: Prices

    def predict(self, candidate: Candidate) -> Prediction:
        samples, rounds = [], 0
        for batch in self.batches:
            rows = [list(_Replay(candidate, trace, self.prices).costs()) for trace in batch]
            rounds += sum(map(len, rows))
            # The rows of a batch wait for each other in every round.
            cost = sum(map(max, itertools.zip_longest(*rows, fillvalue=0)))
            samples.append((max(len(trace.tokens) for trace in batch), cost))
        tokens = sum(len(trace.tokens) for batch in self.batches for trace in batch)
        return Prediction(of_totals(samples, lambda plain, cost: plain / cost), tokens / rounds)


@dataclasses.dataclass(frozen=True)
class _Replay:
    candidate: Candidate
    trace: Trace
    prices: Prices

    def costs(self) -> Iterator[float]:
        """The cost of each round."""
        candidate, trace, position = self.candidate, self.trace, 0
        slots = candidate.nodes or next(iter(candidate.lengths), 0)
        while position < len(trace.tokens):
            room = trace.budget - position - 1
            if candidate.nodes:
                accepted, count, cost = self._tree(position, room)
            else:
                draft, cost = self._chain(0, position, room)
                accepted = prefix_length(draft, trace.tokens[position : position + len(draft)])
                count = len(draft)
            yield cost + self.prices.of_pass(self.prices.target, count, slots)
            position += accepted + 1

    def _slots(self, level: int) -> int:
        lengths = self.candidate.lengths
        return lengths[level] if level < len(lengths) else self.candidate.lookup * Lookup.length

    def _chain(self, level: int, start: int, room: int) -> tuple[list[int], float]:
        """What that level proposes, and the cost of writing it."""
        candidate, slots = self.candidate, self._slots(level)
        if level == len(candidate.drafts):
            return self.trace.copies[min(start, len(self.trace.copies) - 1)][:slots], 0.0
        key, limit = candidate.drafts[level], min(slots, room)
        choices, threshold = self.trace.drafts[key], (level == 0 and candidate.confidence) or 0
        if not self._can_draft(choices, start):
            return [], 0.0
        tokens = []
        for position in range(start, start + limit):
            position = min(position, len(choices.tokens) - 1)
            tokens.append(choices.tokens[position][0])
            if choices.probabilities[position][0] < threshold:
                break
        written, cost = 0, 0.0
        while written < len(tokens):
            inner, inner_cost = self._chain(level + 1, start + written, limit - written - 1)
            curve = self.prices.drafts[key]
            cost += inner_cost + self.prices.of_pass(curve, len(inner), self._slots(level + 1))
            written += prefix_length(inner, tokens[written:]) + 1
        return tokens, cost

    def _can_draft(self, choices: Choices, start: int) -> bool:
        return start < len(choices.tokens) or len(choices.tokens) == len(self.trace.tokens)

    def _tree(self, start: int, room: int) -> tuple[int, int, float]:
        """Grows a tree as `DraftTree` does. Returns the nodes accepted and kept, and the cost."""
        candidate, truth, size = self.candidate, self.trace.tokens, self.candidate.nodes or 0
        key = candidate.drafts[0]
        choices, curve = self.trace.drafts[key], self.prices.drafts[key]
        depth = min(candidate.lengths[0], size, room) * self._can_draft(choices, start)
        frontier, kept, cost = [_Node(1.0, 1.0, True)], list[_Node](), 0.0
        for position in range(start, start + depth):
            widest = DraftTree.beam - 1 if kept else 0
            cost += self.prices.of_pass(curve, len(frontier) - 1, widest)
            at = min(position, len(choices.tokens) - 1)
            level = [
                _Node(
                    node.value * step,
                    step,
                    node.right and (at, token) == (position, truth[at]),
                )
                for node in frontier
                for token, step in zip(choices.tokens[at], choices.probabilities[at], strict=True)
            ]
            level.sort(key=lambda node: -node.value)
            kept = sorted(kept + level, key=lambda node: -node.value)[:size]
            cutoff = kept[-1].value if len(kept) == size else 0
            frontier = [node for node in level[: DraftTree.beam] if node.value > cutoff]
            if not frontier or frontier[0].step < (candidate.confidence or 0):
                break
        return sum(node.right for node in kept), len(kept), cost
