"""A smaller model drafts a chain."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import (
    MOST_SLOTS,
    Context,
    Drafter,
    Drawing,
    History,
    Model,
    Processors,
    Proposal,
    Review,
    Scores,
    Shape,
    State,
)
from specdec.decoding.decode import check_plugin
from specdec.decoding.rounds import Plain, RoundResult, run_round
from specdec.decoding.verifiers.match import Match
from specdec.drafters.common.acceptance import acceptance_probs
from specdec.drafters.common.draft_cache import DraftCache
from specdec.drafters.common.model_based import DraftState, ModelBased, has_draft_cache
from specdec.drafters.common.vocabulary import fitted
from specdec.drafters.lengths import Progress
from specdec.errors import SpecdecError, check_integer, set_integer
from specdec.ops.platforms import bounded_for, bounded_while
from specdec.ops.reductions import at_token, first_argmax
from specdec.ops.rows import write_rows
from specdec.pytrees import pytree, static


@pytree
class _Chain:
    """The draft being written. Its tokens are the end of `history`."""

    history: History
    length: Int[Array, " B"]
    chance: Float[Array, " B"]
    """The estimated probability that the whole draft so far is accepted."""
    going: Bool[Array, " B"]
    """The rows that want more draft tokens."""
    chances: Float[Array, "B N"]
    log_probs: Float[Array, "B N V"] | None


@pytree
class DraftModel(ModelBased):
    """Speculative sampling with a draft model (Leviathan et al., arXiv 2211.17192).

    Attributes:
        model: A smaller model with the target's tokenizer. Its vocabulary's padding may differ.
            Where the text outgrows its context, drafting stops and decoding goes on plainly.
        length: The draft length, or the most that `rule` may ask for.
        drafter: A drafter for the draft model itself, which makes a chain of models. It changes
            how fast the draft is written, never what it says.
        sampling: The draft's own settings. By default, the target's.
        rule: One of `drafters.lengths`.
    """

    length: int = static(default=4)
    drafter: Drafter | None = None

    branches = False

    def __post_init__(self) -> None:
        super().__post_init__()
        set_integer(self, "length", 1, MOST_SLOTS)
        check_plugin("drafter", self._inner, Drafter, "specdec.drafters.Lookup()")
        nodes = self.length * (self._inner.slots + 1)
        check_integer("length * (the inner drafter's slots + 1)", nodes, 1, MOST_SLOTS)
        if self._inner.taps:
            raise SpecdecError(
                f"{type(self._inner).__name__} reads hidden states, which only the outermost "
                "target provides. Use it as the drafter of the target."
            )

    @property
    def slots(self) -> int:
        return self.length

    def check(self, target: Model) -> None:
        super().check(target)
        self._inner.check(self.model)

    def init(self, context: Context) -> DraftState:
        model = fitted(self.model, context.target)
        nodes = self.length * (self._inner.slots + 1)
        draft_cache = DraftCache.start(model, context, nodes, is_chain=self.drafter is None)
        rule = self.rule.init(context.room.shape[0], self.slots, self.length)
        return DraftState(
            draft_cache, rule, self._inner.init(self._inner_context(context, draft_cache))
        )

    def reuse_prefix(
        self, state: DraftState, earlier: DraftState, context: Context, length: Array
    ) -> DraftState:
        if not has_draft_cache(state):
            return state
        state = super().reuse_prefix(state, earlier, context, length)
        inner = self._inner_context(context, state.draft_cache)
        reused = self._inner.reuse_prefix(state.inner, earlier.inner, inner, length)
        return dataclasses.replace(state, inner=reused)

    def kept(self, state: DraftState) -> DraftState:
        return DraftState(state.draft_cache, None, self._inner.kept(state.inner))

    def init_shared(self, target: Model) -> State:
        return self._inner.init_shared(fitted(self.model, target))

    def learn(self, shared: State, context: Context, review: Review) -> State:
        return self._inner.learn(shared, context, review)

    def read_prompt(self, state: DraftState, context: Context, stop: Array) -> DraftState:
        if not has_draft_cache(state):
            return state
        state = super().read_prompt(state, context, stop)
        inner = self._inner_context(context, state.draft_cache)
        return dataclasses.replace(state, inner=self._inner.read_prompt(state.inner, inner, stop))

    def propose(self, state: DraftState, context: Context) -> tuple[Proposal, DraftState]:
        model = fitted(self.model, context.target)
        limit, active = self._plan(state, context)
        state = dataclasses.replace(
            state, draft_cache=state.draft_cache.catch_up(model, context, active)
        )

        def processors_after(chain: _Chain) -> Processors:
            if not context.processors:
                return context.processors
            return context.processors.after(
                chain.history.window(context.history.length, self.length)
            )

        # The draft model decodes as a target of its own. Without an inner drafter, each of its
        # rounds has an empty proposal and is one plain step.
        def inner_round(carry: tuple[DraftState, _Chain]) -> tuple[DraftState, _Chain]:
            state, chain = carry

            def score(
                proposal: Proposal, shape: Shape, drawing: Drawing
            ) -> tuple[Scores, DraftCache]:
                return state.draft_cache.score(
                    model, chain.history, proposal, shape, chain.going, drawing=drawing
                )

            inner = dataclasses.replace(
                self._inner_context(context, state.draft_cache),
                history=chain.history,
                room=chain.going * (limit - chain.length),
                processors=processors_after(chain),
            )
            result, drafter_state, draft_cache = run_round(
                self._inner, state.inner, inner, Match(), inner.sampling, score
            )
            written = self._write(chain, result, inner, state, limit)
            inner = dataclasses.replace(
                inner,
                history=written.history,
                cache=draft_cache.cache,
                processors=processors_after(written),
            )
            drafter_state = self._inner.observe(drafter_state, inner, result.review)
            return DraftState(draft_cache, state.rule, drafter_state), written

        chances = jnp.zeros((limit.shape[0], self.length), jnp.float32)
        # Only rejection sampling reads the draft's distributions.
        log_probs = None if context.noise.shared else jnp.zeros((*chances.shape, model.vocab_size))
        length, certain = jnp.zeros_like(limit), jnp.ones_like(chances[:, 0])
        chain = _Chain(context.history, length, certain, active, chances, log_probs)
        state, chain = bounded_while(
            self.length, lambda carry: carry[1].going.any(), inner_round, (state, chain)
        )
        tokens = chain.history.window(context.history.length, self.length)
        proposal = Proposal.chain(
            tokens, chain.length, log_probs=chain.log_probs, chances=chain.chances
        )
        return proposal, dataclasses.replace(state, rule=self.rule.proposed(state.rule, proposal))

    @property
    def _inner(self) -> Drafter:
        return Plain() if self.drafter is None else self.drafter

    def _inner_context(self, context: Context, draft_cache: DraftCache) -> Context:
        # All levels below share this round's noise and accept on equality, so what comes up is
        # a fresh draw from this model, whichever verifier is on top.
        return dataclasses.replace(
            context,
            sampling=self._sampling(context),
            noise=context.noise.pinned(),
            target=fitted(self.model, context.target),
            cache=draft_cache.cache,
            horizon=context.horizon + self.length,
        )

    def _write(
        self, chain: _Chain, result: RoundResult, inner: Context, state: DraftState, limit: Array
    ) -> _Chain:
        """Adds an inner round's tokens one by one, for as long as the rule wants more."""
        model, accepted = result.review.distributions, result.review.accepted

        def add(index: Array | int, chain: _Chain) -> _Chain:
            # Token `index` of the inner round was sampled after this node. The same noise gives it
            # again here, along with the scores that estimate its acceptance probability.
            node = result.sources[:, index]
            perturbed = model.perturbed(node, inner.noise)
            token = first_argmax(perturbed)
            confidence = at_token(acceptance_probs(perturbed, model.sampling), token)
            adds = chain.going & (index <= accepted)
            count, chance = adds.astype(jnp.int32), chain.chance * jnp.where(adds, confidence, 1)
            length = chain.length + count
            progress = Progress(length, confidence, chance, length, inner.rows)
            more = self.rule.go_on(state.rule, progress)
            log_probs = chain.log_probs
            if log_probs is not None:
                log_probs = write_rows(
                    log_probs, chain.length, model.log_probs(node)[:, None], count
                )
            return _Chain(
                history=chain.history.append(token[:, None], count),
                length=length,
                chance=chance,
                going=jnp.where(adds, more & (length < limit), chain.going),
                chances=write_rows(chain.chances, chain.length, chance[:, None], count),
                log_probs=log_probs,
            )

        if self.drafter is None:
            return add(0, chain)
        return bounded_for(self._inner.depth + 1, accepted.max() + 1, add, chain)
