"""A smaller model drafts a tree."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Int

from specdec.contracts import Context, Proposal, Shape
from specdec.drafters.common.children import SHORTLIST, children_of
from specdec.drafters.common.draft_cache import DraftCache
from specdec.drafters.common.model_based import DraftState, ModelBased
from specdec.drafters.common.tree_growth import (
    Children,
    Frontier,
    TreeDrafter,
    grow,
    with_log_probs,
)
from specdec.drafters.common.vocabulary import fitted
from specdec.drafters.lengths import Progress
from specdec.errors import set_integer, set_number
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static

_Carry = tuple[DraftCache, Int[Array, "B W"], Int[Array, "B W D"]]
_SHORT_BACKLOG = 64
"""It takes less time to read than a round without a draft loses."""
_INSTALMENT = 32
"""Of a long backlog. Reading so many tokens takes about as long as a round's drafting."""


@pytree
class DraftTree(ModelBased, TreeDrafter):
    """The draft's later choices as branches, grown by path probability (as in EAGLE-2).

    Under rejection sampling, children are drawn without replacement, as in Sequoia.

    Attributes:
        model: A smaller model with the target's tokenizer.
        nodes: The most draft tokens a round.
        length: The greatest depth, which is the most passes of the draft.
        branching: Children a node.
        beam: Nodes that each pass expands.
        floor: Nodes with no more than this acceptance probability are not expanded.
        deferred: A lone row reads so many of its prompt's last tokens only after its first token.
            A longer backlog, as after a pause, is read a little in each round.
        sampling: The draft's own settings. By default, the target's.
        rule: One of `drafters.lengths`, for the depth.
    """

    nodes: int = static(default=7)
    length: int = static(default=5)
    branching: int = static(default=3)
    beam: int = static(default=3)
    floor: float = 0.0
    deferred: int | None = static(default=None)

    def __post_init__(self) -> None:
        ModelBased.__post_init__(self)
        TreeDrafter.__post_init__(self)
        set_integer(self, "branching", 1, min(SHORTLIST, self.model.vocab_size))
        set_integer(self, "beam", 1, 64)
        set_number(self, "floor", 0, 1)
        if self.deferred is not None:
            set_integer(self, "deferred", 1)

    def init(self, context: Context) -> DraftState:
        model = fitted(self.model, context.target)
        draft_cache = DraftCache.start(model, context, self.depth * self.beam, is_chain=False)
        rule = self.rule.init(context.room.shape[0], self.slots, self.depth)
        # The inner state marks the rows that sit out their first round.
        return DraftState(draft_cache, rule, jnp.zeros(context.room.shape, bool))

    def read_prompt(self, state: DraftState, context: Context, stop: Array) -> DraftState:
        if self.deferred is None:
            return ModelBased.read_prompt(self, state, context, stop)
        length = context.history.length
        stop = jnp.minimum(stop, length - self.deferred * (context.rows == 1))
        state = ModelBased.read_prompt(self, state, context, stop)
        waits = length - state.draft_cache.committed > _SHORT_BACKLOG
        return dataclasses.replace(state, inner=waits)

    def propose(self, state: DraftState, context: Context) -> tuple[Proposal, DraftState]:
        model = fitted(self.model, context.target)
        limit, active = self._plan(state, context)
        active &= ~state.inner
        if self.deferred is None:
            draft_cache = state.draft_cache.catch_up(model, context, active)
        else:
            backlog = context.history.length - state.draft_cache.committed
            # Every row waits while one reads, and in a batch its drafts are worth less.
            at_once = jnp.maximum((self.deferred + _SHORT_BACKLOG) // context.rows**2, _INSTALMENT)
            is_behind = backlog > at_once
            most = jnp.where(is_behind, _INSTALMENT // context.rows, backlog)
            draft_cache = state.draft_cache.catch_up(model, context, active, most)
            active &= ~is_behind
        # The first pass has no draft tokens yet: it reads the root, and any text before it.
        empty = Proposal.chain(context.history.tokens[:, :0])
        root, draft_cache = draft_cache.score(
            model, context.history, empty, Shape.of(empty), active
        )
        root_depth = context.history.length - 1 - draft_cache.committed
        paths = jnp.full((limit.shape[0], self.beam, self.depth), -1)

        def children(logits: Array, paths: Array, depth: Array | int) -> Children:
            position, sampling = context.history.length + depth, self._sampling(context)
            return children_of(
                logits, paths, position, context, sampling, self.branching, draws=True
            )

        first = children(root.logits, paths[:, :1], 0)
        first = dataclasses.replace(first, probs=first.probs * active[:, None, None])

        def expand(carry: _Carry, frontier: Frontier) -> tuple[Children, _Carry]:
            # For each node of the previous frontier, its slot in the draft's KV cache, and the
            # tokens on its path, which the logits processors need.
            draft_cache, slots, paths = carry
            paths = frontier.paths(paths)
            parents = pick(slots, frontier.origins)
            slots = draft_cache.used[:, None] + jnp.arange(self.beam)
            depths = jnp.broadcast_to(root_depth[:, None] + frontier.depth, slots.shape)
            scores, draft_cache = draft_cache.extend(
                model, frontier.tokens, parents, depths, frontier.count
            )
            return children(scores.logits, paths, frontier.depth), (draft_cache, slots, paths)

        def go_on(frontier: Frontier) -> Array:
            # Only the best node counts. A sum would let a node's own descendants decide its place
            # in the tree, which would bias rejection sampling.
            best = frontier.steps[:, 0], frontier.probs[:, 0]
            progress = Progress(
                jnp.full_like(limit, frontier.depth), *best, frontier.ahead, context.rows
            )
            return (frontier.depth < limit) & self.rule.go_on(state.rule, progress)

        # The root is in the last slot that the first pass filled.
        carry = draft_cache, jnp.broadcast_to(draft_cache.used[:, None] - 1, paths.shape[:2]), paths
        proposal, notes, carry = grow(self, first, expand, go_on, carry, self.beam, self.floor)
        draft_cache, _, _ = carry
        proposal = with_log_probs(proposal, notes, model.vocab_size)
        rule = self.rule.proposed(state.rule, proposal)
        return proposal, DraftState(draft_cache, rule, jnp.zeros_like(active))
