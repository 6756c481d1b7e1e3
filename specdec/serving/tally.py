"""The counts and times of one request, under the names that clients read."""

import itertools
from collections.abc import Sequence
from typing import Any

from specdec import clock
from specdec.decoding.statistics import Stats
from specdec.results import Piece, Result


class Tally:
    """Follows `samples` answers to each of `prompts` prompts. A prompt counts once."""

    def __init__(self, prompts: int, samples: int) -> None:
        self.answers, self._samples = prompts * samples, samples
        self.prompt_tokens = self.completion_tokens = 0
        self.first_seconds = self.seconds = 0.0
        """From the end of the request's body until its first token, and until its latest."""
        self.results: dict[int, Result] = {}
        self._watch = clock.Stopwatch()

    def add(self, index: int, pieces: Sequence[Piece]) -> None:
        self.seconds = self._watch.seconds
        self.first_seconds = self.first_seconds or self.seconds
        self.completion_tokens += sum(piece.token is not None for piece in pieces)
        if (result := pieces[-1].result) is not None:
            self.results[index] = result

    @property
    def is_complete(self) -> bool:
        return len(self.results) == self.answers

    @property
    def stats(self) -> Stats:
        return Stats.pooled([result.stats for result in self.results.values()])

    @property
    def cached_tokens(self) -> int:
        reused = [result.stats.reused_tokens for _, result in sorted(self.results.items())]
        return sum(min(reused[i : i + self._samples]) for i in range(0, len(reused), self._samples))

    def counts(self) -> dict[str, Any]:
        """The usage so far."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }

    def usage(self) -> dict[str, Any]:
        stats = self.stats
        return self.counts() | {
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": stats.accepted,
                "rejected_prediction_tokens": stats.drafted - stats.accepted,
                "reasoning_tokens": sum(x.reply.reasoning_tokens for x in self.results.values()),
            },
        }

    def extras(self) -> dict[str, Any]:
        """llama.cpp's `timings`, and vLLM's `metrics`."""
        stats, cached, decoding = self.stats, self.cached_tokens, self.seconds - self.first_seconds
        timings = {
            "cache_n": cached,
            "prompt_n": self.prompt_tokens - cached,
            "prompt_ms": 1000 * self.first_seconds,
            "prompt_per_second": _ratio(self.prompt_tokens - cached, self.first_seconds),
            "predicted_n": self.completion_tokens,
            "predicted_ms": 1000 * decoding,
            "predicted_per_second": _ratio(self.completion_tokens, decoding),
            "draft_n": stats.drafted,
            "draft_n_accepted": stats.accepted,
        }
        steps = drafting_rounds(stats)
        reached = [steps, *stats.accepted_by_depth, 0]
        speculation = {
            "mean_acceptance_length": 1 + _ratio(stats.accepted, steps),
            "draft_acceptance_rate": _ratio(stats.accepted, stats.drafted),
            "acceptance_histogram": [a - b for a, b in itertools.pairwise(reached)],
            "num_spec_steps": steps,
            "num_accepted_draft_tokens": stats.accepted,
            "num_draft_tokens": stats.drafted,
            "num_spec_tokens": len(stats.accepted_by_depth),
        }
        return {"timings": timings, "metrics": {"speculative_decoding": speculation}}


def drafting_rounds(stats: Stats) -> int:
    """vLLM's figures leave out the rounds without a draft."""
    return next(iter(stats.offered_by_depth), 0)


def _ratio(count: int, total: float) -> float:
    return count / total if total else 0.0
