"""What goes into the loop, what it carries from round to round, and what comes out."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import (
    Cache,
    History,
    Noise,
    Processors,
    Sampling,
    State,
    Taps,
)
from specdec.decoding.forced import Hints
from specdec.decoding.rounds import RoundResult
from specdec.decoding.statistics import log_entries
from specdec.decoding.top_logprobs import TopLogprobs
from specdec.ops.rows import write_rows
from specdec.pytrees import pytree


@pytree
class Inputs:
    """A batch of prompts, in buffers with room for their answers, and each one's settings."""

    prompts: History
    budgets: Int[Array, " B"]
    seeds: Array
    sampling: Sampling
    eos_ids: Int[Array, "B E"]
    processors: Processors = Processors()
    top_logprobs: Bool[Array, "B K"] | None = None
    """Marks as many columns as each row wants of the target's likeliest tokens."""
    written: Int[Array, " B"] | None = None
    """How many of each prompt's last tokens are the start of its answer, after a preemption."""
    rounds: Int[Array, " B"] | None = None
    """How many rounds those took. Each round's noise goes by its number."""
    scopes: Int[Array, " B"] | None = None


@pytree
class Decoded:
    """The answers, from index 0. Only the first `lengths` entries of a row are real."""

    tokens: Int[Array, "B C"]
    lengths: Int[Array, " B"]
    logprobs: Float[Array, "B C"]
    """The target's log-probability of each token, before any logits processor."""
    sampled_logprobs: Float[Array, "B C"]
    """The same after the processors and `Sampling`: what an exact verifier draws it from."""
    finish: Int[Array, " B"]
    """1 for EOS, 3 for the token limit, 4 for a full context, 5 for NaN from the target."""
    rounds: Int[Array, " B"]
    """How many forward passes of the target each row took after prefill."""
    log: Int[Array, "B C 4"]
    """Four columns for each token: its depth in its round, from 0; whether a draft token was
    offered for its position; whether that was accepted; and, on a round's first token, how many
    tokens were drafted."""
    drafter: dict[str, Array]
    """What the target and the drafter report."""
    top_logprobs: TopLogprobs | None = None
    """For `generate`, the target's likeliest tokens at each position."""


@pytree
class Log:
    """What the rounds have noted for each token from position `start` on. See `Decoded`."""

    start: Int[Array, " B"]
    logprobs: Float[Array, "B C"]
    sampled_logprobs: Float[Array, "B C"]
    entries: Int[Array, "B C 4"]
    top: TopLogprobs | None

    def after(
        self, result: RoundResult, logprobs: Array, sampled: Array, length: Array, count: Array
    ) -> "Log":
        at = length - self.start
        return Log(
            self.start,
            write_rows(self.logprobs, at, logprobs, count),
            write_rows(self.sampled_logprobs, at, sampled, count),
            write_rows(self.entries, at, log_entries(result), count),
            self.top and self.top.after(result, at, count),
        )


@pytree
class LoopState:
    """The loop's carry. Every array has its rows on the first axis, but for pools and `shared`.

    Between rounds, the KV cache holds the whole history but for its last token. That token is the
    root of the next draft tree: it has been sampled, but the target has not read it yet.
    """

    history: History
    prompt_length: Int[Array, " B"]
    budgets: Int[Array, " B"]
    noise: Noise
    sampling: Sampling
    eos_ids: Int[Array, "B E"]
    processors: Processors
    """With their states after the whole history."""
    top_logprobs: Bool[Array, "B K"] | None
    cache: Cache
    taps: Taps | None
    drafter: State
    finish: Int[Array, " B"]
    rounds: Int[Array, " B"]
    context: Int[Array, " B"]
    """The longest text that each row's cache can take."""
    shared: State = None
    scopes: Int[Array, " B"] | None = None
    log: Log | None = None
    hints: Hints | None = None

    def logging(self, width: int) -> "LoopState":
        """With a blank log for the next `width` tokens."""
        shape, top = (len(self.finish), width), TopLogprobs.start(self.top_logprobs, width)
        zeros, entries = jnp.zeros(shape, jnp.float32), jnp.zeros((*shape, 4), jnp.int32)
        return dataclasses.replace(self, log=Log(self.history.length, zeros, zeros, entries, top))

    def logged(self, reports: dict[str, Array]) -> Decoded:
        log = self.log
        assert log is not None, "call `logging` first"
        return Decoded(
            tokens=self.history.window(log.start, log.logprobs.shape[1]),
            lengths=self.history.length - log.start,
            logprobs=log.logprobs,
            sampled_logprobs=log.sampled_logprobs,
            finish=self.finish,
            rounds=self.rounds,
            log=log.entries,
            drafter=reports,
            top_logprobs=log.top,
        )
