"""A draft tree from a DFlash or DSpark head.

One forward pass gives logits for every depth. The tree then grows without the head's layers: a
node's children come from its depth's shortlist, with the bias that the node's own token adds.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec import ops
from specdec.contracts import MOST_SLOTS, Context, Proposal
from specdec.contracts.noise import gumbel_at
from specdec.decoding.prefill import chunk_size
from specdec.drafters.common.children import SHORTLIST, adjusted, best_children
from specdec.drafters.common.draft_cache import reused
from specdec.drafters.common.head_based import HeadBased
from specdec.drafters.common.tree_growth import Children, Frontier, grow, with_log_probs
from specdec.errors import SpecdecError, set_integer, set_number
from specdec.models.heads.block import BlockHead
from specdec.models.transformer import KVCache
from specdec.ops.platforms import platform
from specdec.ops.reductions import top_k
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static

_NODES, _WIDEST_BEAM = 7, 16
_CATCH_UP = 64
"""The tokens that a GPU reads in a round. A row that is further behind drafts nothing."""
_Carry = tuple[Array, Int[Array, "B W D"]]
"""For each node of a frontier, the transition's memory and the tokens on its path."""


@pytree
class _Slots:
    """What the forward pass gave for each of `D` depths, with a shortlist of `K` tokens."""

    hidden: Float[Array, "B D H"]
    tokens: Int[Array, "B D K"]
    logits: Float[Array, "B D K"]
    successors: Float[Array, "B D K R"] | None
    """The shortlist's rows of the transition."""
    gumbel: Float[Array, "B D #W K"]
    """The target's noise if it is shared, or else fresh noise for each node of the beam."""
    is_live: Bool[Array, "B D"]


@pytree
class DraftBlock(HeadBased):
    """Drafts a whole block in one forward pass, and keeps the likeliest tree of its tokens.

    It runs DFlash, DFlash 2 and DSpark heads. The trees are those of DDTree and PCTree, and
    `branching=1` is the papers' chain.

    Attributes:
        heads: A head, as `drafters.load` reads it.
        nodes: The most draft tokens a round. By default `length`, and for a tree at least 7.
        length: The greatest depth. By default, all that the head's block gives. A smaller one
            shortens the block, and so the head's pass.
        branching: Children a node.
        beam: Nodes of each depth that get children. By default `nodes`, up to 16.
        min_confidence: A node gets no children if DSpark's confidence head gives them less.
    """

    kind = "block"

    nodes: int = static(default=None)
    length: int = static(default=None)
    branching: int = static(default=8)
    beam: int = static(default=None)
    min_confidence: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.heads, BlockHead):
            raise SpecdecError(
                f"DraftBlock needs a DFlash or DSpark head, not {type(self.heads).__name__}. "
                "specdec.drafters.load(name, target) reads one, and gives its drafter."
            )
        self._settle("length", self.heads.length, self.heads.length)
        self._settle("branching", 1, SHORTLIST)
        self._settle("nodes", max(self.length, _NODES if self.branches else 1))
        self._settle("beam", min(self.nodes, _WIDEST_BEAM))
        branching = min(self.branching, self._shortlist_size)
        beam = self.beam if branching > 1 else 1
        # Sizes beyond these would only add empty slots.
        nodes = min(self.nodes, self.length * beam * branching)
        vars(self).update(branching=branching, beam=beam, nodes=nodes)
        super().__post_init__()
        set_number(self, "min_confidence", 0, 1)
        if self.min_confidence and not self.heads.confidence_inputs:
            raise SpecdecError("This head has no confidence head. Leave min_confidence out.")

    def init(self, context: Context) -> KVCache:
        """The state is the head's KV cache, which holds the context of all but the last token."""
        width = chunk_size(context.history.tokens.shape[1])
        return context.new_cache(self.heads.stack, max(width, self.depth + 1))

    def reuse_prefix(
        self, state: KVCache, earlier: KVCache, context: Context, length: Array
    ) -> KVCache:
        return reused(self.heads.stack, state, earlier, earlier.length, length)[0]

    def read_prompt(self, state: KVCache, context: Context, stop: Array) -> KVCache:
        return self._read(state, context, stop, chunk_size(context.history.tokens.shape[1]))

    def propose(self, state: KVCache, context: Context) -> tuple[Proposal, KVCache]:
        length = context.history.length
        if platform() == "gpu":  # A loop would make the host wait.
            state = self._read_once(state, context, length, _CATCH_UP)
        else:  # A round adds at most `depth + 1` tokens, so one pass usually reads them all.
            state = self._read(state, context, length, self.depth + 1)
        anchor = context.history.last(1)[:, 0]
        # A row with room for only one token gets that as its bonus token, so it drafts nothing.
        drafts = (context.room > 1) & (state.length >= length - 1)
        count = jnp.where(drafts, jnp.minimum(context.room, self.depth), 0)
        hidden, state = self.heads.predict(context.target, state, anchor, self.depth, count)
        return self._grow(self._slots(hidden, count, context), anchor, context), state

    def _read(self, cache: KVCache, context: Context, stop: Array, width: int) -> KVCache:
        return lax.while_loop(
            lambda cache: _unread(cache, context, stop).any(),
            lambda cache: self._read_once(cache, context, stop, width),
            cache,
        )

    def _read_once(self, cache: KVCache, context: Context, stop: Array, width: int) -> KVCache:
        width = min(width, max(chunk_size(context.history.tokens.shape[1]), self.depth + 1))
        count = jnp.minimum(_unread(cache, context, stop), width)
        return self.heads.read(cache, self._states(context, cache.length, count, width), count)

    @property
    def _shortlist_size(self) -> int:
        head = self.heads
        wanted = (head.transition and head.transition.candidates) or SHORTLIST
        return min(wanted, head.output_size or head.config.vocab_size)

    def _settle(self, name: str, default: int, highest: int = MOST_SLOTS) -> None:
        if getattr(self, name) is None:
            vars(self)[name] = default
        set_integer(self, name, 1, highest)

    def _slots(self, hidden: Float[Array, "B D H"], count: Array, context: Context) -> _Slots:
        head, noise, size = self.heads, context.noise, self._shortlist_size
        logits = head.logits(context.target, hidden, count)
        top, rows = (
            x.reshape(*hidden.shape[:2], size) for x in top_k(lax.collapse(logits, 0, 2), size)
        )
        tokens = rows if head.token_ids is None else head.token_ids[rows]
        successors = head.transition and ops.embed(head.params["successors"]["weight"], rows)

        def gumbel(position: Int[Array, " B"], tokens: Int[Array, "B K"]) -> Array:
            if noise.shared:
                return gumbel_at(noise, position, tokens)[:, None]
            return noise.gumbel(position, self.beam * size).reshape(-1, self.beam, size)

        def sampled() -> Array:
            positions = context.history.length[:, None] + jnp.arange(self.depth)
            return jax.vmap(gumbel, 1, 1)(positions, tokens)

        def greedy() -> Array:
            return jnp.zeros_like(top)[:, :, None].repeat(1 if noise.shared else self.beam, 2)

        noises = context.sampling.either(greedy, sampled)
        return _Slots(
            hidden, tokens, top, successors, noises, jnp.arange(self.depth) < count[:, None]
        )

    def _grow(self, slots: _Slots, anchor: Int[Array, " B"], context: Context) -> Proposal:
        def children(depth: Array | int, previous: Array, carry: _Carry) -> tuple[Children, _Carry]:
            slot = jax.tree.map(lambda x: x[:, depth], slots)
            found, memory = self._follow(slot, previous, *carry, context)
            return found, (memory, carry[1])

        def expand(carry: _Carry, frontier: Frontier) -> tuple[Children, _Carry]:
            carry = pick(carry[0], frontier.origins), frontier.paths(carry[1])
            return children(frontier.depth, frontier.tokens, carry)

        root = self.heads.fresh_memory(len(anchor), 1), self._root_paths(context)[:, :1]
        first, (memory, _) = children(0, anchor[:, None], root)
        carry = jnp.repeat(memory, self.beam, 1), self._root_paths(context)
        proposal, notes, _ = grow(self, first, expand, None, carry, self.beam)
        return with_log_probs(proposal, notes, context.target.vocab_size)

    def _follow(
        self,
        slot: _Slots,
        previous: Int[Array, "B W"],
        memory: Array,
        paths: Int[Array, "B W D"],
        context: Context,
    ) -> tuple[Children, Array]:
        """The children of `W` nodes, given the entries of `_Slots` for their depth."""
        sampling, width = context.sampling, previous.shape[1]
        hidden = jnp.repeat(slot.hidden[:, None], width, 1)
        features, memory, confidence = self.heads.follow(hidden, previous, memory)
        logits = jnp.repeat(slot.logits[:, None], width, 1)
        if slot.successors is not None:
            logits += ops.ordered_sum(features[:, :, None] * slot.successors[:, None])
        found = best_children(
            adjusted(logits, paths, context, sampling, slot.tokens),
            slot.tokens[:, None],
            sampling,
            self.branching,
            lambda: slot.gumbel[:, :width],
            is_drawn=not context.noise.shared,
        )
        probs = found.probs
        if confidence is not None:
            probs = self._with_confidence(probs, jax.nn.sigmoid(confidence)[..., None])
        probs = jnp.where(slot.is_live[:, None, None], probs, 0)
        return dataclasses.replace(found, probs=probs), memory

    def _with_confidence(
        self, probs: Float[Array, "B W K"], confidence: Float[Array, "B W 1"]
    ) -> Float[Array, "B W K"]:
        """Averages two estimates for the first child. Its siblings share what that leaves.

        The confidence head has learnt the head's errors, and only the logits show the noise.
        """
        first = (probs[..., :1] + confidence) / 2
        others = probs[..., 1:] * (1 - first) / jnp.maximum(1 - probs[..., :1], 1e-6)
        probs = jnp.concatenate([first, jnp.minimum(others, first)], -1)
        return jnp.where(confidence >= self.min_confidence, probs, 0)


def _unread(cache: KVCache, context: Context, stop: Array) -> Int[Array, " B"]:
    stop = (context.room > 0) * jnp.minimum(context.history.length - 1, stop)
    return jnp.maximum(stop - cache.length, 0)
