"""A draft tree from an autoregressive head: EAGLE, EAGLE-3, or multi-token prediction.

The head's input is shifted by one: it reads token `i` together with a feature of position `i - 1`,
which comes from the target's hidden states. So it can read the root, which the target has not read
yet. Below the root, its own features stand in for the target's.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts import ROOT, Cache, Context, Nodes, Proposal
from specdec.decoding.prefill import chunk_size
from specdec.drafters.common.draft_cache import reused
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
        cache = context.new_cache(self.heads.decoder(context.target), slots)
        return _HeadState(cache, jnp.full(batch, self.heads.skipped, jnp.int32))

    def reuse_prefix(
        self, state: _HeadState, earlier: _HeadState, context: Context, length: Array
    ) -> _HeadState:
        decoder, skipped = self.heads.decoder(context.target), self.heads.skipped
        wanted = jnp.maximum(length - skipped, 0)
        cache, kept = reused(decoder, state.cache, earlier.cache, earlier.read - skipped, wanted)
        return _HeadState(cache, kept + skipped)

    def read_prompt(self, state: _HeadState, context: Context, stop: Array) -> _HeadState:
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
            carry = cache, tree, slots, hidden, paths
            return children(hidden, frontier.depth, count, paths), carry

        roots = jnp.full((len(length), self.beam), ROOT, jnp.int32)
        first = children(root, 0, None)
        tree, hidden = jnp.tile(roots, self.depth), jnp.repeat(root, self.beam, 1)
        carry = state.cache, tree, roots, hidden, self._root_paths(context)
        proposal, _, (cache, *_) = grow(
            self, first, expand, self._has_room(context), carry, self.beam
        )
        return proposal, dataclasses.replace(state, cache=cache)

    def _read(
        self, state: _HeadState, context: Context, stop: Int[Array, " B"], width: int
    ) -> tuple[_HeadState, Float[Array, "B 1 H"]]:
        """Commits the history before `stop`, and returns the head's feature of its last token."""
        stop = jnp.where(context.room > 0, stop, state.read)

        def before(read: Array, count: Array) -> _Hidden:
            """The shift by one. The first token has no state before it, and gets zeros."""
            taps = self._states(context, read - 1, count, width)
            is_first = (read[:, None] + jnp.arange(width) == 0)[..., None]
            return jnp.where(is_first, 0, self.heads.target_features(taps, count))

        def step(carry: tuple[Cache, Array, Array]) -> tuple[Cache, Array, Array]:
            cache, read, last = carry
            count = jnp.clip(stop - read, 0, width)
            tokens = jnp.maximum(context.history.window(read, width), 0)
            nodes = Nodes.chain(tokens, read - self.heads.skipped, count)
            hidden, cache = self._extend(context, cache, before(read, count), nodes)
            last = jnp.where(count[:, None, None] > 0, pick(hidden, count[:, None] - 1), last)
            return self.heads.decoder(context.target).commit(cache, count), read + count, last

        like = jax.eval_shape(before, stop, stop)
        first = state.cache, state.read, jnp.zeros((len(stop), 1, like.shape[2]), like.dtype)
        cache, read, last = lax.while_loop(lambda carry: (carry[1] < stop).any(), step, first)
        return _HeadState(cache, read), last

    def _extend(
        self, context: Context, cache: Cache, before: _Hidden, nodes: Nodes
    ) -> tuple[_Hidden, Cache]:
        decoder = self.heads.decoder(context.target)
        fused = self.heads.fuse(context.target, before, nodes).astype(decoder.dtype)
        states, cache = decoder.run_layers(fused, cache, nodes, range(decoder.config.layers))
        return self.heads.own_features(states[-1]).astype(before.dtype), cache
