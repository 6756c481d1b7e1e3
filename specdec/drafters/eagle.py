"""A draft tree from an autoregressive head: EAGLE, EAGLE-3, or multi-token prediction.

The head's input is shifted by one: it reads token `i` together with a feature of position `i - 1`,
which comes from the target's hidden states. So it can read the root, which the target has not read
yet. Below the root, its own features stand in for the target's.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts import ROOT, Cache, Context, Nodes, Proposal, Review
from specdec.contracts.trees import with_root
from specdec.decoding.prefill import chunk_size
from specdec.drafters.common.head_based import HeadBased
from specdec.drafters.common.tree_growth import Children, Frontier, grow
from specdec.ops.rows import pick, write_rows
from specdec.pytrees import pytree

_Hidden = Float[Array, "B T H"]
_Carry = tuple[Cache, Int[Array, "B S"], Int[Array, "B W"], _Hidden, Int[Array, "B W D"]]


@pytree
class _HeadState:
    """The head's KV cache commits only what it computed from the target's true hidden states."""

    cache: Cache
    read: Int[Array, " B"]
    """How many tokens of the history it has read. The cache lacks the `skipped` first ones."""
    before: Float[Array, "B C H"]
    """For each token of the history, the target's feature of the token before it."""


@pytree
class Eagle(HeadBased):
    """A layer drafts token by token, and a tree grows by path probability (as in EAGLE-2).

    Attributes:
        heads: An EAGLE, EAGLE-3 or multi-token prediction head. See `drafters.load`.
        nodes: The most draft tokens a round.
        length: The greatest depth, which is the most passes of the head.
        branching: Children a node.
        beam: Nodes that each pass expands.
    """

    kind = "eagle"
    other_kinds = ("eagle3", "mtp")

    def init(self, context: Context) -> _HeadState:
        batch, capacity = context.history.tokens.shape
        slots = max(chunk_size(capacity), self.depth + 1, self.depth * self.beam)
        cache = self.heads.decoder(context.target).init_cache(batch, capacity, slots)
        features = self.heads.target_features(context.taps, context.history.length - 1)
        # The shift by one. The first token has no state before it, and gets zeros.
        before = jnp.pad(features[:, :-1], ((0, 0), (1, 0), (0, 0)))
        return _HeadState(cache, jnp.full(batch, self.heads.skipped, jnp.int32), before)

    def read_prompt(self, state: _HeadState, context: Context, stop: Array) -> _HeadState:
        if not isinstance(state, _HeadState):  # A subclass may have a state of its own.
            return state
        history = context.history
        stop = jnp.minimum(history.length - 1, stop)
        return self._read(state, context, stop, chunk_size(history.tokens.shape[1]))[0]

    def propose(self, state: _HeadState, context: Context) -> tuple[Proposal, _HeadState]:
        length = context.history.length
        # A round adds at most `depth + 1` tokens, so one pass usually reads them all.
        state, root = self._read(state, context, length, self.depth + 1)

        def children(
            hidden: _Hidden, depth: Array | int, count: Array | None, paths: Array | None = None
        ) -> Children:
            logits = self.heads.logits(context.target, hidden, count)
            return self._children(logits, length + depth, context, paths)

        def expand(carry: _Carry, frontier: Frontier) -> tuple[Children, _Carry]:
            # `slots` and `hidden` belong to the previous frontier. The root is committed, so the
            # nodes at depth `d` take the `beam` tentative slots from `(d - 1) * beam` on.
            cache, tree, slots, hidden, paths = carry
            start, count = jnp.full_like(length, (frontier.depth - 1) * self.beam), frontier.count
            tree = write_rows(tree, start, pick(slots, frontier.origins), count)
            position = length - 1 - self.heads.skipped + frontier.depth
            positions = jnp.broadcast_to(position[:, None], slots.shape)
            nodes = Nodes(frontier.tokens, positions, tree, start, count)
            hidden, cache = self._extend(context, cache, pick(hidden, frontier.origins), nodes)
            slots = start[:, None] + jnp.arange(self.beam)
            paths = frontier.paths(paths)
            return children(hidden, frontier.depth, count, paths), (
                cache,
                tree,
                slots,
                hidden,
                paths,
            )

        def go_on(frontier: Frontier) -> Array:
            return frontier.depth < context.room - 1

        roots = jnp.full((len(length), self.beam), ROOT, jnp.int32)
        first = children(root, 0, None)
        tree, hidden = jnp.tile(roots, self.depth), jnp.repeat(root, self.beam, 1)
        carry = state.cache, tree, roots, hidden, self._root_paths(context)
        proposal, _, (cache, *_) = grow(self, first, expand, go_on, carry, self.beam)
        return proposal, dataclasses.replace(state, cache=cache)

    def observe(self, state: _HeadState, context: Context, review: Review) -> _HeadState:
        start = review.distributions.history.length
        # The new tokens follow the root (tap 0) and the accepted slots (tap `slot + 1`), so those
        # states are already shifted by one.
        taps = tuple(pick(tap, with_root(review.path + 1, 0)) for tap in review.taps)
        count = context.history.length - start
        before = write_rows(state.before, start, self.heads.target_features(taps, count), count)
        return dataclasses.replace(state, before=before)

    def _read(
        self, state: _HeadState, context: Context, stop: Int[Array, " B"], width: int
    ) -> tuple[_HeadState, Float[Array, "B 1 H"]]:
        """Commits the history before `stop`, and returns the head's feature of its last token."""
        stop = jnp.where(context.room > 0, stop, state.read)

        def step(carry: tuple[Cache, Array, Array]) -> tuple[Cache, Array, Array]:
            cache, read, last = carry
            count = jnp.clip(stop - read, 0, width)
            tokens = jnp.maximum(context.history.window(read, width), 0)
            nodes = Nodes.chain(tokens, read - self.heads.skipped, count)
            before = pick(state.before, read[:, None] + jnp.arange(width))
            hidden, cache = self._extend(context, cache, before, nodes)
            last = jnp.where(count[:, None, None] > 0, pick(hidden, count[:, None] - 1), last)
            return self.heads.decoder(context.target).commit(cache, count), read + count, last

        cache, read, last = lax.while_loop(
            lambda carry: (carry[1] < stop).any(),
            step,
            (state.cache, state.read, state.before[:, :1]),
        )
        return _HeadState(cache, read, state.before), last

    def _extend(
        self, context: Context, cache: Cache, before: _Hidden, nodes: Nodes
    ) -> tuple[_Hidden, Cache]:
        decoder = self.heads.decoder(context.target)
        fused = self.heads.fuse(context.target, before, nodes).astype(decoder.dtype)
        states, cache = decoder.run_layers(fused, cache, nodes, range(decoder.config.layers))
        return self.heads.own_features(states[-1]).astype(before.dtype), cache
