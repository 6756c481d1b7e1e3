"""The loop: prefill, then rounds until every row has finished."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import (
    ROOT,
    Cache,
    Context,
    Drafter,
    Drawing,
    History,
    Model,
    Nodes,
    Noise,
    Processors,
    Proposal,
    Sampling,
    Scores,
    Shape,
    State,
    Verifier,
)
from specdec.contracts.trees import with_root
from specdec.decoding.forced import with_forced_text
from specdec.decoding.prefill import Prefiller, tentative_slots
from specdec.decoding.rounds import RoundResult, run_round
from specdec.decoding.statistics import log_entries
from specdec.decoding.stopping import Finish, cut
from specdec.decoding.top_logprobs import TopLogprobs
from specdec.ops.platforms import columns
from specdec.ops.reductions import at_token, log_normalizer
from specdec.ops.rows import pick, write_rows
from specdec.pytrees import pytree
from specdec.storage import programs


@pytree
class RowSettings:
    """Takes the place of a `Decoder`'s sampling settings and EOS ids, with values for each row."""

    sampling: Sampling
    eos_ids: Int[Array, "B E"]


@pytree
class Request:
    """A batch of prompts, in buffers with room for their answers, and each one's limit and seed."""

    prompts: History
    budgets: Int[Array, " B"]
    seeds: Array
    settings: RowSettings | None = None
    processors: Processors = Processors()
    top_logprobs: Bool[Array, "B K"] | None = None
    """Marks as many columns as each row wants of the target's likeliest tokens."""


@pytree
class Decoded:
    """The answers, from index 0. Only the first `lengths` entries of a row are real."""

    tokens: Int[Array, "B C"]
    lengths: Int[Array, " B"]
    logprobs: Float[Array, "B C"]
    """The target's log-probability of each token, before any logits processor."""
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
class LoopState:
    """The loop's carry.

    Between rounds, the KV cache holds the whole history but for its last token. That token is the
    root of the next draft tree: it has been sampled, but the target has not read it yet. `history`
    is indexed from the prompt's start, and `logprobs` and `log` from the answer's. A row
    is replaced by writing a state of one row into the first axis of every array.
    """

    history: History
    prompt_length: Int[Array, " B"]
    budgets: Int[Array, " B"]
    noise: Noise
    cache: Cache
    drafter: State
    finish: Int[Array, " B"]
    rounds: Int[Array, " B"]
    logprobs: Float[Array, "B C"]
    log: Int[Array, "B C 4"]
    settings: RowSettings | None = None
    processors: Processors = Processors()
    """With their states after the whole history."""
    top_logprobs: TopLogprobs | None = None


@pytree
class Decoder:
    """Everything that stays the same from round to round."""

    target: Model
    drafter: Drafter
    verifier: Verifier
    sampling: Sampling
    eos_ids: Int[Array, " E"]

    @property
    def gives_plain_tokens(self) -> bool:
        """Whether the verifier promises the tokens of plain decoding, whatever is proposed."""
        return type(self.verifier).exact is True and self.verifier.shares_noise

    def prefiller(self, capacity: int) -> Prefiller:
        slots = tentative_slots(capacity, self.drafter.slots)
        return Prefiller(self.target, slots, tuple(self.drafter.taps))

    def start(self, request: Request) -> LoopState:
        """Prefills the prompts and initializes the drafter."""
        prompts, capacity = request.prompts, request.prompts.tokens.shape[1]
        prefiller = self.prefiller(capacity)
        read = prefiller.read(prefiller.allocate(prompts), prompts, request.budgets, capacity)
        state = self.read_prompt(self.begin(request, read.cache, read.taps), capacity)
        return dataclasses.replace(
            state,
            processors=request.processors.start(prompts, self.target.vocab_size),
            top_logprobs=TopLogprobs.start(request.top_logprobs, capacity),
        )

    def begin(self, request: Request, cache: Cache, taps: tuple[Array, ...]) -> LoopState:
        """The state after the target's prefill, with a drafter that has yet to read the prompts."""
        history = request.prompts
        batch, capacity = history.tokens.shape
        zeros = jnp.zeros(batch, jnp.int32)
        state = LoopState(
            history=history,
            prompt_length=history.length,
            budgets=request.budgets,
            noise=Noise.from_seeds(request.seeds, self.verifier.shares_noise),
            cache=cache,
            drafter=None,
            finish=zeros,
            rounds=zeros,
            logprobs=jnp.zeros((batch, capacity), jnp.float32),
            log=jnp.zeros((batch, capacity, 4), jnp.int32),
            settings=request.settings,
        )
        state = self._finish_full_rows(state)
        context = dataclasses.replace(self._context(state), taps=taps)
        # A weakly typed leaf would lose that type in the first slice, and the second slice would
        # compile again.
        drafter_state = jax.tree.map(_firmly_typed, self.drafter.init(context))
        return dataclasses.replace(state, drafter=drafter_state)

    def reuse_prefix(self, state: LoopState, earlier: State, length: Array) -> LoopState:
        """Lets the drafter take over what it has read of another text's first `length` tokens."""
        reused = self.drafter.reuse_prefix(state.drafter, earlier, self._context(state), length)
        return dataclasses.replace(state, drafter=reused)

    def read_prompt(self, state: LoopState, stop: int | Array, joins: int | Array = 0) -> LoopState:
        """Lets the drafter read the prompts up to `stop`. They will join `joins` other rows."""
        context = self._context(state)
        if context.live_rows is not None:
            context = dataclasses.replace(context, live_rows=context.live_rows + joins)
        read = self.drafter.read_prompt(state.drafter, context, jnp.asarray(stop))
        return dataclasses.replace(state, drafter=read)

    def round(self, state: LoopState) -> tuple[LoopState, RoundResult]:
        """Proposes, scores, verifies and commits once."""
        context, sampling = self._context(state), self._sampling(state)
        running = context.room > 0

        def score(proposal: Proposal, shape: Shape, drawing: Drawing) -> tuple[Scores, Cache]:
            # The root takes the cache's slot 0, so every draft token moves up by one, and a parent
            # of `ROOT` (-1) becomes slot 0. The root is at position `length - 1`.
            nodes = Nodes(
                tokens=with_root(proposal.tokens, jnp.maximum(state.history.last(1)[:, 0], 0)),
                positions=state.history.length[:, None] - 1 + shape.depths,
                parents=with_root(proposal.parents + 1, ROOT),
                start=jnp.zeros_like(proposal.count),
                count=running * (proposal.count + 1),
                is_chain=proposal.is_chain,
                drawing=drawing,
            )
            if proposal.head_start is not None:
                return self.target.resume(proposal.head_start, nodes, self.drafter.taps)
            return self.target.extend(state.cache, nodes, self.drafter.taps)

        written = state.history.length - state.prompt_length
        drafter = with_forced_text(self.drafter, context, written, state.rounds)
        result, drafter_state, cache = run_round(
            drafter, state.drafter, context, self.verifier, sampling, score
        )
        review = result.review
        # A round yields the accepted draft tokens and one bonus token.
        count = jnp.minimum(review.accepted + 1, context.room)
        logprobs = _logprobs(result, count)
        count, reason = cut(result.tokens, logprobs, count, (state.settings or self).eos_ids)
        # The history gains `count` tokens, and the cache gains the `count` nodes that they follow:
        # the root and all of them but the last, which is the next round's root.
        path = None if review.proposal.is_chain else result.sources + 1
        after = dataclasses.replace(
            state,
            history=state.history.append(result.tokens, count),
            cache=self.target.commit(cache, count, path),
            finish=jnp.where(running, reason, state.finish),
            rounds=state.rounds + running,
            logprobs=write_rows(state.logprobs, written, logprobs, count),
            log=write_rows(state.log, written, log_entries(result), count),
            processors=state.processors.after(result.tokens, count),
            top_logprobs=state.top_logprobs and state.top_logprobs.after(result, written, count),
        )
        after = self._finish_full_rows(after)
        # A row that has just finished took part in this round, so the drafter sees its old room.
        seen = dataclasses.replace(
            context,
            history=after.history,
            settled=after.history.length,
            cache=after.cache,
            processors=after.processors.only(running),
        )
        drafter_state = drafter.observe(drafter_state, seen, review)
        return dataclasses.replace(after, drafter=drafter_state), result

    def advance(self, state: LoopState, rounds: int | Array, until: int | Array = 0) -> LoopState:
        """Runs up to `rounds` rounds, and stops early when only `until` rows are still running."""

        def unfinished(carry: tuple[Array, LoopState]) -> Array:
            return (carry[0] < rounds) & ((carry[1].finish == Finish.RUNNING).sum() > until)

        def step(carry: tuple[Array, LoopState]) -> tuple[Array, LoopState]:
            return carry[0] + 1, self.round(carry[1])[0]

        return lax.while_loop(unfinished, step, (jnp.int32(0), state))[1]

    def answers(self, state: LoopState) -> Decoded:
        history = state.history
        return Decoded(
            tokens=history.window(state.prompt_length, history.tokens.shape[1]),
            lengths=history.length - state.prompt_length,
            logprobs=state.logprobs,
            finish=state.finish,
            rounds=state.rounds,
            log=state.log,
            drafter=self.target.report(state.cache) | self.drafter.report(state.drafter),
            top_logprobs=state.top_logprobs,
        )

    def _room(self, state: LoopState) -> tuple[Array, Array]:
        """How many tokens are left in each row's budget, and in its context."""
        length, capacity = state.history.length, state.history.tokens.shape[1]
        in_context = (min(self.target.max_context, capacity) - length) * (length > 0)
        return state.budgets - (length - state.prompt_length), in_context

    def _finish_full_rows(self, state: LoopState) -> LoopState:
        in_budget, in_context = self._room(state)
        full = jnp.where(
            in_budget <= 0, int(Finish.LENGTH), (in_context <= 0) * int(Finish.CONTEXT)
        )
        finish = jnp.where(state.finish == Finish.RUNNING, full, state.finish)
        return dataclasses.replace(state, finish=finish)

    def _sampling(self, state: LoopState) -> Sampling:
        if state.settings is None:
            return self.sampling
        # Rows that have ended count as greedy, so that no noise or filter runs for their sake.
        running = functools.partial(jnp.where, state.finish == Finish.RUNNING)
        return jax.tree.map(running, state.settings.sampling, Sampling())

    def _context(self, state: LoopState) -> Context:
        # With other verifiers the tokens depend on the proposals, so these must ignore other rows.
        counts_rows = self.gives_plain_tokens and self.target.skips_dead_tokens
        live_rows = jnp.maximum((state.finish == Finish.RUNNING).sum(), 1)
        return Context(
            history=state.history,
            room=jnp.minimum(*self._room(state)) * (state.finish == Finish.RUNNING),
            settled=state.history.length,
            sampling=self.verifier.draft_sampling(self._sampling(state)),
            noise=state.noise.fork(state.rounds),
            target=self.target,
            cache=state.cache,
            live_rows=live_rows if counts_rows else None,
            processors=state.processors.only(state.finish == Finish.RUNNING),
        )


def _firmly_typed(leaf: Array) -> Array:
    return jnp.asarray(leaf, jax.typeof(leaf).dtype) if jax.typeof(leaf).weak_type else leaf


def _logprobs(result: RoundResult, count: Int[Array, " B"]) -> Float[Array, "B D+1"]:
    """The target's raw log-probability of each of a round's first `count` tokens."""

    def column(index: Array) -> Array:
        logits = pick(result.review.logits, result.sources[:, index] + 1)
        return at_token(logits, result.tokens[:, index]) - log_normalizer(logits)

    return columns(result.tokens.shape[1], count.max(), column)


@jax.jit
def run(decoder: Decoder, request: Request) -> Decoded:
    """The whole decode as one program."""
    state = decoder.start(request)
    return decoder.answers(decoder.advance(state, request.prompts.tokens.shape[1]))


@jax.jit
def start(decoder: Decoder, request: Request) -> LoopState:
    """The first part of `run`, for callers who continue in slices."""
    return decoder.start(request)


@programs.jit(donate_argnames="state")
def advance(
    decoder: Decoder, state: LoopState, rounds: int, until: int = 0
) -> tuple[LoopState, Decoded]:
    """A slice of `run`'s loop. It donates `state`, so that the KV caches are updated in place."""
    state = decoder.advance(state, rounds, until)
    return state, decoder.answers(state)
