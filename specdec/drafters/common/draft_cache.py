"""Keeps a draft model's KV cache in step with the history.

It compares its tokens with the history's, and never looks at what verification accepted. So it
stays right when its proposal was merged, cut or skipped, and when its own target is a draft model
whose tokens are later rejected.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specdec.contracts import (
    ROOT,
    Cache,
    Context,
    Drawing,
    History,
    Model,
    Nodes,
    Proposal,
    Scores,
    Shape,
)
from specdec.contracts.trees import fold_paths, with_root
from specdec.decoding.prefill import chunk_size, conditioned, prefill
from specdec.ops.rows import pick, select_rows, write_rows
from specdec.pytrees import pytree, static

_LAG = 3
"""The most settled tokens that are read in the root's pass. A longer backlog is prefilled. Some lag
is normal: after a fully accepted round, the draft model has not read its own last token."""
_NARROWEST_CHUNK = 16


def within_context(model: Model, context: Context) -> Bool[Array, " B"]:
    """The rows that want a draft and that the model can still read."""
    return (context.room > 0) & (context.history.length <= model.max_context)


def reused(
    model: Model, empty: Cache, earlier: Cache, committed: Array, length: Array
) -> tuple[Cache, Int[Array, " B"]]:
    """A cache with up to `length` of the entries that `earlier` has committed, and their count."""
    kept = jnp.minimum(committed, length)
    if (cache := model.rewind_cache(earlier, kept)) is not None:
        return cache, kept
    fits = (kept == committed) & (kept > 0)
    return select_rows(fits, earlier, empty), kept * fits


@pytree
class DraftCache:
    """A draft model's KV cache, and a record of the tree in its tentative slots.

    The cache has committed `history[:committed]`, all of it settled. Each slot below `used` holds a
    token at position `committed + depth`. The slots keep the last draft until `catch_up` commits
    the part of it that became text, so accepted tokens need no second forward pass.
    """

    cache: Cache
    committed: Int[Array, " B"]
    settled: Int[Array, " B"]
    """`Context.settled` at the last commit, to tell whether the text has advanced since."""
    tokens: Int[Array, "B S"]
    parents: Int[Array, "B S"]
    depths: Int[Array, "B S"]
    """Each slot's number of tentative ancestors, so 0 directly after the committed text."""
    used: Int[Array, " B"]
    lead: int = static()
    """The most tokens of history, the root included, that one pass may have to read."""
    nodes: int = static()
    """The most slots that one proposal fills besides."""
    is_chain: bool = static()

    @classmethod
    def start(cls, model: Model, context: Context, nodes: int, is_chain: bool) -> "DraftCache":
        """Allocates the cache. `read_prompt` fills it, or else the first `catch_up`."""
        batch, capacity = context.history.tokens.shape
        lead = _LAG + context.horizon + 1
        # A nested draft proposes several times between commits, and reuses its earlier nodes.
        slots = lead + nodes * min(context.horizon + 1, 4)
        cache = context.new_cache(model, max(slots, chunk_size(capacity)))
        if (source := context.history.source) is not None:
            source = dataclasses.replace(source, target_cache=context.cache)
        cache = conditioned(model, cache, source)
        zeros = jnp.zeros(batch, jnp.int32)
        tree = jnp.zeros((batch, slots), jnp.int32)
        parents = tree + jnp.arange(slots) - 1
        is_chain = is_chain and context.horizon == 0
        return cls(cache, zeros, zeros, tree, parents, tree, zeros, lead, nodes, is_chain)

    def reuse_prefix(self, model: Model, earlier: "DraftCache", length: Array) -> "DraftCache":
        """Starts from what `earlier` has committed of the first `length` tokens, if it can."""
        cache, kept = reused(model, self.cache, earlier.cache, earlier.committed, length)
        return dataclasses.replace(self, cache=cache, committed=kept)

    def read_prompt(self, model: Model, context: Context, stop: Array) -> "DraftCache":
        """Prefills the prompt up to `stop`, but not its last token, the root."""
        history = context.history
        stop = within_context(model, context) * jnp.minimum(history.length - 1, stop)
        stop = jnp.maximum(stop, self.committed)
        cache, _ = prefill(model, self.cache, history, self.committed, stop)
        return dataclasses.replace(self, cache=cache, committed=stop)

    def catch_up(
        self, model: Model, context: Context, active: Bool[Array, " B"], most: Array | None = None
    ) -> "DraftCache":
        """Commits what has been settled since the last proposal, and makes room for the next.

        A row whose backlog exceeds its entry of `most` stays behind, and so must not be scored.
        """
        # The last settled token may be the root. It stays out, since drafting needs its logits.
        goal = context.settled - 1
        moved = active & (context.settled != self.settled)
        matching = self._matching_slots(context.history, goal) & moved[:, None]
        count = jnp.where(matching, self.depths + 1, 0).max(1)
        # The path to commit has, at each depth, the first slot that matches the history.
        levels = jnp.arange(self.depths.shape[1])[None, :, None]
        path = (matching[:, None, :] & (self.depths[:, None, :] == levels)).argmax(-1)
        cache = model.commit(self.cache, count, None if self.is_chain else path)
        committed = self.committed + count
        # Text that was never drafted here is prefilled now if there is much, or else by `score`.
        stop = jnp.where(moved & (goal - committed > _LAG), goal, committed)
        stop = stop if most is None else jnp.minimum(stop, committed + most)
        # Few rows lag at a time, and the CPU kernels would clear a whole chunk for each other row.
        chunk = chunk_size(context.history.tokens.shape[1])
        if model.skips_dead_tokens:
            chunk = min(max(chunk // len(stop), _NARROWEST_CHUNK), chunk)
        cache, _ = prefill(model, cache, context.history, committed, stop, chunk=chunk)
        # Committing frees all slots. So does running out of them, and `score` then reads the
        # uncommitted history again.
        full = self.used + self.lead + self.nodes > self.tokens.shape[1]
        return dataclasses.replace(
            self,
            cache=cache,
            committed=stop,
            settled=jnp.where(moved, context.settled, self.settled),
            used=jnp.where(moved | (active & full), 0, self.used),
        )

    def score(
        self,
        model: Model,
        history: History,
        proposal: Proposal,
        shape: Shape,
        active: Bool[Array, " B"],
        drawing: Drawing | None = None,
    ) -> tuple[Scores, "DraftCache"]:
        """Scores the root and a proposal, in one pass with any history that the cache lacks."""
        # After the committed text, `known` tokens of the history are already in slots, ending at
        # `anchor`. The other `missing` ones end with the root, so there is at least one.
        matching = self._matching_slots(history, history.length - 1)
        reach = jnp.where(matching, self.depths + 1, 0)
        known = reach.max(1)
        anchor = jnp.where(known > 0, reach.argmax(1), ROOT)[:, None]
        missing = history.length - self.committed - known

        # Each row's pass is its missing tokens as a chain below `anchor`, and then the proposal.
        # Column `c` goes into slot `used + c`, so draft token `i` lands in `root_slot + i + 1`.
        size = proposal.tokens.shape[1]
        column = jnp.arange(self.lead + size)[None, :]
        node = column - (missing[:, None] - 1)  # 0 at the root, negative before it
        root_slot = (self.used + missing - 1)[:, None]
        text = history.window(history.length - missing, self.lead + size)
        above = pick(with_root(proposal.parents + 1, 0), node)
        parents = root_slot + jnp.where(node > 0, above, node - 1)
        depths = (known + missing - 1)[:, None] + jnp.where(
            node > 0, pick(shape.depths, node), node
        )
        scores, draft_cache = self.extend(
            model,
            jnp.where(node > 0, pick(with_root(proposal.tokens, 0), node), text),
            jnp.where(column == 0, anchor, parents),
            depths,
            active * (missing + proposal.count),
            drawing,
        )
        # The caller expects the root at index 0, so drop the columns before it.
        wanted = missing[:, None] - 1 + jnp.arange(size + 1)
        return Scores(pick(scores.logits, wanted)), draft_cache

    def extend(
        self,
        model: Model,
        tokens: Int[Array, "B T"],
        parents: Int[Array, "B T"],
        depths: Int[Array, "B T"],
        count: Int[Array, " B"],
        drawing: Drawing | None = None,
    ) -> tuple[Scores, "DraftCache"]:
        """Scores `count` more nodes in the slots from `used` on. `parents` are slots."""
        tree = write_rows(self.parents, self.used, parents, count)
        positions = self.committed[:, None] + jnp.maximum(depths, 0)
        nodes = Nodes(jnp.maximum(tokens, 0), positions, tree, self.used, count, self.is_chain)
        scores, cache = model.extend(self.cache, dataclasses.replace(nodes, drawing=drawing), ())
        return scores, dataclasses.replace(
            self,
            cache=cache,
            tokens=write_rows(self.tokens, self.used, tokens, count),
            parents=tree,
            depths=write_rows(self.depths, self.used, depths, count),
            used=self.used + count,
        )

    def _matching_slots(self, history: History, stop: Int[Array, " B"]) -> Bool[Array, "B S"]:
        """The slots whose whole path agrees with the history before `stop`."""
        positions = self.committed[:, None] + self.depths
        agrees = (
            (jnp.arange(self.tokens.shape[1]) < self.used[:, None])
            & (positions < stop[:, None])
            & (self.tokens == pick(history.tokens, positions))
        )
        return fold_paths(jnp.logical_and, agrees, self.parents)
