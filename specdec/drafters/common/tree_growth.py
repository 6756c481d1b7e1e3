"""Growing a draft tree by path probability, level by level, and keeping its best nodes."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import MOST_SLOTS, ROOT, Drafter, Proposal
from specdec.errors import set_integer
from specdec.ops.platforms import bounded_while
from specdec.ops.rows import pick
from specdec.pytrees import pytree

_Carry = TypeVar("_Carry")


class TreeDrafter(Drafter):
    """A drafter that grows a tree of up to `nodes` draft tokens, at most `length` deep."""

    nodes: int
    length: int

    def __post_init__(self) -> None:
        set_integer(self, "nodes", 1, MOST_SLOTS)
        set_integer(self, "length", 1, 64)

    @property
    def slots(self) -> int:
        return self.nodes

    @property
    def depth(self) -> int:
        return min(self.length, self.nodes)


@pytree
class Children:
    """The `K` best draft tokens after each of `W` nodes."""

    tokens: Int[Array, "B W K"]
    probs: Float[Array, "B W K"]
    """Acceptance probabilities given the parent, not rising along `K`. 0 marks an empty place."""
    notes: Any = None
    """For children that were drawn, the `[B, W, K, S]` ids of a shortlist and their `log q`."""


@pytree
class Frontier:
    """The nodes to expand next, likeliest first."""

    tokens: Int[Array, "B W"]
    probs: Float[Array, "B W"]
    """The acceptance probability of the whole path to each node."""
    steps: Float[Array, "B W"]
    """Their acceptance probabilities given the parent."""
    origins: Int[Array, "B W"]
    """Each parent's place in the previous frontier."""
    ahead: Int[Array, " B"]
    """How many nodes of the tree are at least as likely as the first of these."""
    count: Int[Array, " B"]
    """How many of the `W` nodes are live. It is 0 once a row has stopped growing."""
    depth: Int[Array, ""]
    """The depth of these nodes in all rows, which is 1 for the root's children."""

    def paths(self, before: Any) -> Int[Array, "B W D"]:
        """The tokens down to each node and then -1, given the previous frontier's."""
        return pick(before, self.origins).at[:, :, self.depth - 1].set(self.tokens)


def with_log_probs(proposal: Proposal, notes: Any, vocab_size: int) -> Proposal:
    """Spreads the `q` that drawn nodes have noted, since verification needs it by id."""
    if notes is None:
        return proposal
    blank = jnp.full(vocab_size, -jnp.inf)
    log_probs = jax.vmap(jax.vmap(lambda ids, values: blank.at[ids].set(values)))(*notes)
    return dataclasses.replace(proposal, log_probs=log_probs)


def best_nodes(
    tokens: Int[Array, "B M"], parents: Int[Array, "B M"], probs: Float[Array, "B M"], slots: int
) -> tuple[Proposal, Int[Array, "B slots"]]:
    """The likeliest nodes as a proposal, in falling order, and where each came from.

    No child is likelier than its parent and ties keep their order, so every prefix is a tree.
    """
    probs, order = lax.top_k(probs, slots)
    # Parents are indices into the old order, so find where each of them has moved.
    moved = (pick(parents, order)[:, :, None] == order[:, None, :]).argmax(-1)
    parents = jnp.where(pick(parents, order) == ROOT, ROOT, moved)
    count = (probs > 0).sum(1, dtype=jnp.int32)
    return Proposal(pick(tokens, order), parents, count, chances=probs), order


def grow(
    drafter: Drafter,
    first: Children,
    expand: Callable[[_Carry, Frontier], tuple[Children, _Carry]],
    go_on: Callable[[Frontier], Bool[Array, " B"]] | None,
    carry: _Carry,
    beam: int,
    floor: float | Array = 0.0,
) -> tuple[Proposal, Any, _Carry]:
    """Grows a draft tree of the drafter's `slots` and `depth`, by beam search.

    Args:
        drafter: Gives the size and the depth of the tree.
        first: The root's children, with `W` of 1.
        expand: Gives the children of a frontier, usually by one forward pass, and the new carry.
        go_on: Says which rows want a frontier expanded. With None, every level is expanded and
            nothing is pruned on the way, which suits an `expand` that costs less than pruning.
        carry: Any state that `expand` needs.
        beam: How many of each level's likeliest nodes are expanded.
        floor: Nodes whose path has no more than this acceptance probability are not expanded.

    Returns:
        The likeliest nodes as a proposal, their notes, and the last carry.
    """
    batch, _, branching = first.tokens.shape
    slots, depth, width = drafter.slots, drafter.depth, beam * branching

    # The pool holds every candidate: tokens, parents, path probabilities, conditional probabilities
    # and notes. Level `l`, at depth `l + 1`, fills the `width` entries from `l * width` on, where
    # child `k` of frontier node `w` is entry `w * branching + k`. Parents are indices into the
    # pool, and a probability of 0 marks an empty entry.
    def flat(values: Array) -> Array:
        return values.reshape(batch, -1, *values.shape[3:])

    def widened(values: Array) -> Array:
        padding = max(depth * width, slots) - branching
        return jnp.pad(flat(values), [(0, 0), (0, padding)] + [(0, 0)] * (values.ndim - 3))

    def choose(pool: tuple, level: Array, alive: Array) -> tuple[Frontier, Array]:
        tokens, _, probs, steps, _ = pool
        best, index = lax.top_k(lax.dynamic_slice_in_dim(probs, level * width, width, 1), beam)
        if go_on is not None:
            # A node that is not among the best `slots` cannot have a child that is.
            cutoff = lax.top_k(probs, slots)[0].min(1, keepdims=True)
            best = jnp.where(best > jnp.maximum(cutoff, floor), best, 0)
        nodes, count = level * width + index, (best > 0).sum(1, dtype=jnp.int32)
        ahead = (probs >= best[:, :1]).sum(1, dtype=jnp.int32)
        # By the pool's layout, `index // branching` is the parent's place in its frontier.
        parts = pick(tokens, nodes), best, pick(steps, nodes), index // branching, ahead
        wanted = alive & (level + 1 < depth)
        if go_on is not None:
            wanted &= go_on(Frontier(*parts, count, level + 1))
        return Frontier(*parts, count * wanted, level + 1), nodes

    def deepen(loop: tuple) -> tuple:
        pool, frontier, nodes, carry = loop
        children, carry = expand(carry, frontier)
        live = (jnp.arange(beam) < frontier.count[:, None])[..., None]
        probs = jnp.where(live, frontier.probs[..., None] * children.probs, 0)
        parents = jnp.broadcast_to(nodes[..., None], probs.shape)
        # The children of nodes at depth `d` are level `d`.
        pool = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(
                old, flat(new), frontier.depth * width, 1
            ),
            pool,
            (children.tokens, parents, probs, children.probs, children.notes),
        )
        return pool, *choose(pool, frontier.depth, frontier.count > 0), carry

    roots = jnp.full_like(first.tokens, ROOT)
    pool = jax.tree.map(widened, (first.tokens, roots, first.probs, first.probs, first.notes))
    loop = pool, *choose(pool, jnp.int32(0), jnp.ones(batch, bool)), carry
    if go_on is None:
        loop = lax.fori_loop(0, depth - 1, lambda _, loop: deepen(loop), loop)
    else:
        loop = bounded_while(depth - 1, lambda loop: loop[1].count.any(), deepen, loop)
    (tokens, parents, probs, _, notes), _, _, carry = loop
    proposal, order = best_nodes(tokens, parents, probs, slots)
    if not drafter.branches:
        proposal = Proposal.chain(proposal.tokens, proposal.count, chances=proposal.chances)
    return proposal, jax.tree.map(lambda values: pick(values, order), notes), carry
