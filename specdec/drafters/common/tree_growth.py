"""Growing a tree by path probability, level by level, and keeping its best nodes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts import ROOT, Proposal
from specdec.ops.rows import pick
from specdec.pytrees import pytree

_Carry = TypeVar("_Carry")


@pytree
class Children:
    """The `K` best guesses after each of `W` nodes."""

    tokens: Int[Array, "B W K"]
    chances: Float[Array, "B W K"]
    """Given the parent, and not rising along `K`. 0 marks no guess."""
    notes: Any = None
    """Arrays of shape `[B, W, K, ...]` that stay with the nodes."""


@pytree
class Frontier:
    """The nodes to expand next, likeliest first."""

    tokens: Int[Array, "B W"]
    chances: Float[Array, "B W"]
    steps: Float[Array, "B W"]
    """Their chances given the parent."""
    origins: Int[Array, "B W"]
    """Each parent's place in the previous frontier."""
    ahead: Int[Array, " B"]
    """How many nodes of the tree are at least as likely as the first of these."""
    count: Int[Array, " B"]
    depth: Int[Array, ""]


def best_nodes(
    tokens: Int[Array, "B M"], parents: Int[Array, "B M"], chances: Float[Array, "B M"], slots: int
) -> tuple[Proposal, Int[Array, "B slots"]]:
    """The likeliest nodes as a proposal, in falling order, and where each came from.

    No child is likelier than its parent and ties keep their order, so every prefix is a tree.
    """
    chances, order = lax.top_k(chances, slots)
    moved = (pick(parents, order)[:, :, None] == order[:, None, :]).argmax(-1)
    parents = jnp.where(pick(parents, order) == ROOT, ROOT, moved)
    count = (chances > 0).sum(1, dtype=jnp.int32)
    return Proposal(pick(tokens, order), parents, count, chances=chances), order


def grow(
    first: Children,
    expand: Callable[[_Carry, Frontier], tuple[Children, _Carry]],
    go_on: Callable[[Frontier], Bool[Array, " B"]],
    carry: _Carry,
    *,
    slots: int,
    depth: int,
    beam: int,
    floor: float = 0.0,
) -> tuple[Proposal, Any, _Carry]:
    """Expands the `beam` likeliest nodes of each level, if their chance is above `floor`.

    `first` holds the root's children. Returns the best `slots` nodes, their notes, and the carry.
    """
    batch, _, branching = first.tokens.shape
    width = beam * branching

    def flat(values: Array) -> Array:
        return values.reshape(batch, -1, *values.shape[3:])

    def widened(values: Array) -> Array:
        padding = max(depth * width, slots) - branching
        return jnp.pad(flat(values), [(0, 0), (0, padding)] + [(0, 0)] * (values.ndim - 3))

    def choose(pool: tuple, level: Array, alive: Array) -> tuple[Frontier, Array]:
        tokens, _, chances, steps, _ = pool
        best, index = lax.top_k(lax.dynamic_slice_in_dim(chances, level * width, width, 1), beam)
        # Below the last place in the budget, a node's children cannot make it either.
        cutoff = lax.top_k(chances, slots)[0].min(1, keepdims=True)
        best = jnp.where(best > jnp.maximum(cutoff, floor), best, 0)
        nodes, count = level * width + index, (best > 0).sum(1, dtype=jnp.int32)
        ahead = (chances >= best[:, :1]).sum(1, dtype=jnp.int32)
        parts = pick(tokens, nodes), best, pick(steps, nodes), index // branching, ahead
        wanted = alive & (level + 1 < depth) & go_on(Frontier(*parts, count, level + 1))
        return Frontier(*parts, count * wanted, level + 1), nodes

    def deepen(loop: tuple) -> tuple:
        pool, frontier, nodes, carry = loop
        children, carry = expand(carry, frontier)
        live = (jnp.arange(beam) < frontier.count[:, None])[..., None]
        chances = jnp.where(live, frontier.chances[..., None] * children.chances, 0)
        parents = jnp.broadcast_to(nodes[..., None], chances.shape)
        pool = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(
                old, flat(new), frontier.depth * width, 1
            ),
            pool,
            (children.tokens, parents, chances, children.chances, children.notes),
        )
        return pool, *choose(pool, frontier.depth, frontier.count > 0), carry

    roots = jnp.full_like(first.tokens, ROOT)
    pool = jax.tree.map(widened, (first.tokens, roots, first.chances, first.chances, first.notes))
    loop = pool, *choose(pool, jnp.int32(0), jnp.ones(batch, bool)), carry
    pool, _, _, carry = lax.while_loop(lambda loop: loop[1].count.any(), deepen, loop)
    proposal, order = best_nodes(pool[0], pool[1], pool[2], slots)
    return proposal, jax.tree.map(lambda notes: pick(notes, order), pool[4]), carry
