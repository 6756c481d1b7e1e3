"""What the drafters that run a draft model share."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specdec.contracts import Context, Drafter, Model, Review, Sampling, State
from specdec.decoding.decode import check_plugin
from specdec.drafters.common.draft_cache import DraftCache, within_context
from specdec.drafters.common.vocabulary import check_same_tokenizer, fitted
from specdec.drafters.lengths import Fixed, Progress
from specdec.pytrees import pytree


@pytree
class DraftState:
    draft_cache: DraftCache
    rule: State
    inner: State = None


def has_draft_cache(state: State) -> bool:
    """A self-draft borrows the target's cache instead."""
    return isinstance(state.draft_cache, DraftCache)


@pytree
class ModelBased(Drafter):
    """A drafter with a model, sampling settings of its own, and a rule for the length."""

    model: Model
    _: dataclasses.KW_ONLY
    sampling: Sampling | None = None
    rule: Fixed = Fixed()

    def __post_init__(self) -> None:
        check_plugin("The draft", self.model, Model, "specdec.load(name)")
        check_plugin("rule", self.rule, Fixed, "specdec.drafters.lengths.Confidence()")
        if self.sampling is not None:
            check_plugin("sampling", self.sampling, Sampling, "specdec.Sampling()")

    def check(self, target: Model) -> None:
        check_same_tokenizer(self.model, target)

    def reuse_prefix(self, state: State, earlier: State, context: Context, length: Array) -> State:
        # A lossy model's cache can depend on whether a token was read as part of a prompt.
        if not (has_draft_cache(state) and self.model.exact):
            return state
        reused = state.draft_cache.reuse_prefix(self.model, earlier.draft_cache, length)
        return dataclasses.replace(state, draft_cache=reused)

    def read_prompt(self, state: State, context: Context, stop: Array) -> State:
        if not has_draft_cache(state):
            return state
        # A row that will not draft at first, as in a full batch, catches up if it ever does.
        stop = stop * self._wants_a_draft(state, context)
        read = state.draft_cache.read_prompt(fitted(self.model, context.target), context, stop)
        return dataclasses.replace(state, draft_cache=read)

    def observe(self, state: DraftState, context: Context, review: Review) -> DraftState:
        return dataclasses.replace(state, rule=self.rule.observe(state.rule, context, review))

    def _sampling(self, context: Context) -> Sampling:
        return context.sampling if self.sampling is None else self.sampling

    def _plan(
        self, state: DraftState, context: Context
    ) -> tuple[Int[Array, " B"], Bool[Array, " B"]]:
        """The depth that each row has room for, and whether it drafts at all this round."""
        # The last token that a row has room for will be the bonus token.
        limit = jnp.minimum(self.depth, context.room - 1)
        wanted = self._wants_a_draft(state, context)
        return limit, within_context(self.model, context) & (limit > 0) & wanted

    def _wants_a_draft(self, state: DraftState, context: Context) -> Bool[Array, " B"]:
        zeros, ones = jnp.zeros_like(context.room), jnp.ones(context.room.shape, jnp.float32)
        return self.rule.go_on(state.rule, Progress(zeros, ones, ones, zeros, context.rows))
