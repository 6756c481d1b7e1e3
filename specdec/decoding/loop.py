"""The loop: prefill, then rounds until every row has finished."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts import (
    ROOT,
    Cache,
    Context,
    Drafter,
    Drawing,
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
from specdec.decoding.forced import with_free_drafts
from specdec.decoding.narrowing import narrowed
from specdec.decoding.paging import Pager
from specdec.decoding.prefill import Prefilled, Prefiller, tentative_slots
from specdec.decoding.rounds import RoundResult, run_round
from specdec.decoding.shared import UNHEARD
from specdec.decoding.state import Decoded, Inputs, LoopState
from specdec.decoding.stopping import Finish, cut
from specdec.ops.platforms import columns
from specdec.ops.reductions import at_token, log_normalizer, natively
from specdec.ops.rows import pick, select_rows
from specdec.pytrees import pytree, replace_unchecked

_TOKENS_A_STEP = 8


@pytree
class Decoder:
    """Everything that stays the same from round to round, and from request to request."""

    target: Model
    drafter: Drafter
    verifier: Verifier
    joins: Array | None = dataclasses.field(default=None, kw_only=True)
    """Within one program: how many rows are about to be decoded beside the running ones."""

    @property
    def gives_plain_tokens(self) -> bool:
        """Whether the verifier promises the tokens of plain decoding, whatever is proposed."""
        return type(self.verifier).exact is True and self.verifier.shares_noise

    def prefiller(self, capacity: int) -> Prefiller:
        slots = tentative_slots(capacity, self.drafter.slots)
        return Prefiller(self.target, slots, tuple(self.drafter.taps))

    def start(self, inputs: Inputs) -> LoopState:
        """Prefills the prompts and initializes the drafter, with a dense cache for each row."""
        prompts, capacity = inputs.prompts, inputs.prompts.tokens.shape[1]
        prefiller = self.prefiller(capacity)
        prefilled = prefiller.allocate(prompts, 0 if inputs.written is None else inputs.written)
        prefilled = prefiller.read(prefilled, prompts, inputs.budgets, capacity)
        state = self.begin(inputs, prefilled, self.init_shared())
        return self.read_prompt(state, capacity).logging(capacity)

    def rereads(self, inputs: Inputs) -> bool:
        """Whether these texts can reach the length at which the target must prefill them again."""
        most = min(self.target.max_context, inputs.prompts.tokens.shape[1])
        return (self.target.rereads_at or most) < most

    def reread(self, inputs: Inputs, state: LoopState) -> LoopState:
        """Lets the rows go on that have stopped at that length. The others lose their caches."""
        again = (state.finish == Finish.CONTEXT) & (state.context == self.target.rereads_at)
        written, budgets = state.history.length - state.prompt_length, inputs.budgets * again
        fields: Any = {"prompts": state.history, "written": written, "rounds": state.rounds}
        resumed = self.start(dataclasses.replace(inputs, budgets=budgets, **fields))
        finish = jnp.where(again, resumed.finish, state.finish)
        return dataclasses.replace(resumed, finish=finish, log=state.log, shared=state.shared)

    def init_shared(self) -> State:
        return jax.tree.map(_firmly_typed, self.drafter.init_shared(self.target))

    def begin(
        self, inputs: Inputs, prefilled: Prefilled, shared: State, pager: Pager | None = None
    ) -> LoopState:
        """The state after the target's prefill, with a drafter that has yet to read the prompts."""
        history, taps = inputs.prompts, prefilled.taps
        zeros = jnp.zeros(len(history.length), jnp.int32)
        most = min(self.target.max_context, history.tokens.shape[1])
        rereads_at = min(self.target.rereads_at or most, most)
        state = LoopState(
            history=history,
            prompt_length=history.length - (0 if inputs.written is None else inputs.written),
            budgets=inputs.budgets,
            noise=Noise.from_seeds(inputs.seeds, self.verifier.shares_noise),
            sampling=inputs.sampling,
            eos_ids=inputs.eos_ids,
            processors=Processors(),
            top_logprobs=inputs.top_logprobs,
            cache=prefilled.cache,
            taps=taps,
            drafter=None,
            finish=zeros,
            rounds=zeros if inputs.rounds is None else inputs.rounds,
            context=jnp.where(history.length < rereads_at, rereads_at, most).astype(jnp.int32),
            shared=shared,
            scopes=None if shared is None else inputs.scopes,
        )
        state = self.finish_full_rows(state)
        context = dataclasses.replace(
            self._context(state),
            taps=taps.window(taps.layers, zeros, prefilled.done, history.tokens.shape[1])
            if taps
            else (),
            allocate=pager.cache if pager else None,
        )
        return dataclasses.replace(
            state,
            drafter=jax.tree.map(_firmly_typed, self.drafter.init(context)),
            processors=_started(inputs, state.prompt_length, self.target.vocab_size),
        )

    def reuse_prefix(self, state: LoopState, earlier: State, length: Array) -> LoopState:
        """Lets the drafter take over what it has read of another text's first `length` tokens."""
        reused = self.drafter.reuse_prefix(state.drafter, earlier, self._context(state), length)
        return dataclasses.replace(state, drafter=reused)

    def read_prompt(self, state: LoopState, stop: int | Array) -> LoopState:
        """Lets the drafter read the prompts up to `stop`."""
        context = self._context(state)
        read = self.drafter.read_prompt(state.drafter, context, jnp.asarray(stop))
        return dataclasses.replace(state, drafter=read)

    def mark(self, *arrays: Array) -> tuple[Array, ...]:
        """What one phase of a round hands to the next. A benchmark reads the clock here."""
        return arrays

    def round(self, state: LoopState) -> tuple[LoopState, RoundResult]:
        """Proposes, scores, verifies and commits once."""
        with natively(self.target.skips_dead_tokens):
            return self._round(state)

    def _round(self, state: LoopState) -> tuple[LoopState, RoundResult]:
        context, sampling = self._context(state), self._sampling(state)
        running = context.room > 0

        def score(proposal: Proposal, shape: Shape, drawing: Drawing) -> tuple[Scores, Cache]:
            # The root takes the cache's slot 0, so every draft token moves up by one, and a parent
            # of `ROOT` (-1) becomes slot 0. The root is at position `length - 1`.
            tokens = with_root(proposal.tokens, jnp.maximum(state.history.last(1)[:, 0], 0))
            tokens, count = self.mark(tokens, running * (proposal.count + 1))
            nodes = Nodes(
                tokens=tokens,
                positions=state.history.length[:, None] - 1 + shape.depths,
                parents=with_root(proposal.parents + 1, ROOT),
                start=jnp.zeros_like(proposal.count),
                count=count,
                is_chain=proposal.is_chain,
                drawing=drawing,
            )
            if proposal.head_start is not None:
                return self.target.resume(proposal.head_start, nodes, self.drafter.taps)
            return self.target.extend(state.cache, nodes, self.drafter.taps)

        written = state.history.length - state.prompt_length
        usual = (written - state.rounds) / jnp.maximum(state.rounds, 1)
        # With other verifiers, the slots that one row needs could change the tokens of another.
        may_widen = self.gives_plain_tokens
        own = narrowed(self.drafter, len(running)) if may_widen else self.drafter
        drafter = with_free_drafts(own, context, state.hints, usual, may_widen)
        result, drafter_state, cache = run_round(
            drafter, state.drafter, context, self.verifier, sampling, score
        )
        review = result.review
        # A round yields the accepted draft tokens and one bonus token.
        count, _ = self.mark(jnp.minimum(review.accepted + 1, context.room), result.tokens)
        logprobs = _logprobs(result, count)
        count, reason = cut(result.tokens, logprobs, count, state.eos_ids)
        # The history gains `count` tokens, and the cache gains the `count` nodes that they follow:
        # the root and all of them but the last, which is the next round's root.
        path = None if review.proposal.is_chain else result.sources + 1
        taps, length = state.taps, state.history.length
        if taps:
            taps = taps.written(
                length - 1, count, [pick(x, result.sources + 1) for x in review.taps]
            )
        after = dataclasses.replace(
            state,
            history=state.history.append(result.tokens, count),
            cache=self.target.commit(cache, count, path),
            finish=jnp.where(running, reason, state.finish),
            rounds=state.rounds + running,
            taps=taps,
            processors=state.processors.after(result.tokens, count),
            log=state.log
            and state.log.after(result, logprobs, _sampled_logprobs(result, count), length, count),
        )
        after = self.finish_full_rows(after)
        # A row that has just finished took part in this round, so the drafter sees its old room.
        seen = dataclasses.replace(
            context,
            history=after.history,
            settled=after.history.length,
            cache=after.cache,
            hidden=after.taps,
            processors=after.processors.only(running),
        )
        drafter_state, shared = drafter.observe(drafter_state, seen, review), state.shared
        # With other verifiers, what one request has taught would change the tokens of another.
        if shared is not None and self.gives_plain_tokens:
            room = seen.room * (True if state.scopes is None else state.scopes != UNHEARD)
            shared = own.learn(shared, dataclasses.replace(seen, room=room), review)
        return dataclasses.replace(after, drafter=drafter_state, shared=shared), result

    def advance(
        self,
        state: LoopState,
        rounds: int | Array,
        tokens: int | Array | None = None,
        until_one_ends: bool | Array = False,
    ) -> LoopState:
        """Runs up to `rounds` rounds, and starts none once a row has gained more than `tokens`."""

        def unfinished(carry: tuple[Array, LoopState]) -> Array:
            played, now = carry
            wishes = jnp.int32(now.finish == Finish.RUNNING)
            if tokens is not None:
                is_full = now.history.length - state.history.length > tokens
                has_ended = (now.finish != state.finish) & until_one_ends
                wishes = jnp.where(is_full | has_ended, 2, wishes)
            # One reduction, since on a mesh each is an exchange: some row runs, and none objects.
            return (played < rounds) & (wishes.max() == 1)

        def step(carry: tuple[Array, LoopState]) -> tuple[Array, LoopState]:
            return carry[0] + 1, self.round(carry[1])[0]

        return lax.while_loop(unfinished, step, (jnp.int32(0), state))[1]

    def report(self, state: LoopState) -> dict[str, Array]:
        return self.target.report(state.cache) | self.drafter.report(state.drafter)

    def _room(self, state: LoopState) -> tuple[Array, Array]:
        """How many tokens are left in each row's budget, and in its context."""
        length = state.history.length
        in_context = (state.context - length) * (length > 0)
        return state.budgets - (length - state.prompt_length), in_context

    def finish_full_rows(self, state: LoopState) -> LoopState:
        in_budget, in_context = self._room(state)
        full = jnp.where(
            in_budget <= 0, int(Finish.LENGTH), (in_context <= 0) * int(Finish.CONTEXT)
        )
        finish = jnp.where(state.finish == Finish.RUNNING, full, state.finish)
        return dataclasses.replace(state, finish=finish)

    def _sampling(self, state: LoopState) -> Sampling:
        # Rows that have ended count as greedy, so that no noise or filter runs for their sake.
        running, own = state.finish == Finish.RUNNING, vars(state.sampling)
        fields = {name: jnp.where(running, own[name], x) for name, x in vars(Sampling()).items()}
        return replace_unchecked(state.sampling, **fields)

    def _context(self, state: LoopState) -> Context:
        # With other verifiers the tokens depend on the proposals, so these must ignore other rows.
        counts_rows = self.gives_plain_tokens and self.target.skips_dead_tokens
        live_rows = jnp.maximum((state.finish == Finish.RUNNING).sum(), 1)
        live_rows += 0 if self.joins is None else self.joins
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
            hidden=state.taps,
            shared=state.shared,
            scopes=state.scopes,
        )


def by_row(sampling: Sampling, rows: int) -> Sampling:
    """The same settings in each row."""
    return jax.tree.map(
        lambda x: jnp.repeat(_firmly_typed(jnp.asarray(x))[None], rows, 0), sampling
    )


def _started(inputs: Inputs, prompt_length: Array, vocab_size: int) -> Processors:
    """The processors' states, which follow from the prompt and what there is of the answer."""
    history = inputs.prompts
    started = inputs.processors.start(
        dataclasses.replace(history, length=prompt_length), vocab_size
    )
    if inputs.written is None or not started:
        return started

    def read(step: Array, processors: Processors) -> Processors:
        first = prompt_length + step * _TOKENS_A_STEP
        return processors.after(history.window(first, _TOKENS_A_STEP))

    return lax.fori_loop(0, -(-inputs.written.max() // _TOKENS_A_STEP), read, started)


def _firmly_typed(leaf: Any) -> Array:
    """A weakly typed leaf would lose that type in the first slice, and compile a second."""
    return jnp.asarray(leaf, jax.typeof(leaf).dtype) if jax.typeof(leaf).weak_type else leaf


def _logprobs(result: RoundResult, count: Int[Array, " B"]) -> Float[Array, "B D+1"]:
    """The target's raw log-probability of each of a round's first `count` tokens."""

    def column(index: Array) -> Array:
        logits = pick(result.review.logits, result.sources[:, index] + 1)
        return at_token(logits, result.tokens[:, index]) - log_normalizer(logits)

    return columns(result.tokens.shape[1], count.max(), column)


def _sampled_logprobs(result: RoundResult, count: Int[Array, " B"]) -> Float[Array, "B D+1"]:
    """The same after the logits processors, the temperature and the filters."""

    def column(index: Array) -> Array:
        log_probs = result.review.distributions.log_probs(result.sources[:, index])
        return at_token(log_probs, result.tokens[:, index])

    if result.sampled_logprobs is not None:
        return result.sampled_logprobs
    return columns(result.tokens.shape[1], count.max(), column)


@jax.jit
def run(decoder: Decoder, inputs: Inputs) -> Decoded:
    """The whole decode as one program."""
    capacity = inputs.prompts.tokens.shape[1]
    state = decoder.advance(decoder.start(inputs), capacity)
    reports = decoder.report(state)
    if decoder.rereads(inputs):
        stopped, state = state, decoder.advance(decoder.reread(inputs, state), capacity)
        reports = select_rows(state.rounds > stopped.rounds, decoder.report(state), reports)
    return state.logged(reports)
