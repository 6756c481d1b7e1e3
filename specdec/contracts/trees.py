"""Draft trees, given as parent indices where a parent precedes its children."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specdec.contracts.model import HeadStart
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static

ROOT = -1
"""The parent of a node that follows the text directly."""

MOST_SLOTS = 1024
"""The largest proposal. Tree arithmetic grows with its square."""


@pytree
class Proposal:
    """A tree of guesses. The first `count` slots of a row are live; parents precede children."""

    tokens: Int[Array, "B N"]
    parents: Int[Array, "B N"]
    count: Int[Array, " B"]
    log_probs: Float[Array, "B N V"] | None = None
    """What each token was really drawn from, given its earlier siblings. None means one-hot."""
    chances: Float[Array, "B N"] | None = None
    """An estimate that each node is accepted, its ancestors included. Affects only speed."""
    score_only: Bool[Array, "B N"] | None = None
    """Nodes that the target scores for the drafter's benefit, and that are never accepted."""
    is_chain: bool = static(default=False)
    head_start: HeadStart | None = None
    """From a drafter that works in the target's cache. It holds for these very tokens only."""

    @classmethod
    def chain(
        cls,
        tokens: Int[Array, "B N"],
        count: Int[Array, " B"] | None = None,
        *,
        log_probs: Float[Array, "B N V"] | None = None,
        chances: Float[Array, "B N"] | None = None,
    ) -> "Proposal":
        """One run of tokens a row, all live unless `count` says otherwise."""
        batch, slots = tokens.shape
        parents = jnp.broadcast_to(jnp.arange(slots) - 1, tokens.shape)
        count = jnp.full(batch, slots) if count is None else count
        return cls(tokens, parents, count, log_probs, chances, is_chain=True)

    @property
    def live(self) -> Bool[Array, "B N"]:
        return jnp.arange(self.tokens.shape[1]) < self.count[:, None]

    @property
    def candidates(self) -> Bool[Array, "B N"]:
        """The nodes that a verifier may accept."""
        return self.live if self.score_only is None else self.live & ~self.score_only


def fold_paths(
    combine: Callable[[Array, Array], Array], values: Array, parents: Int[Array, "B N"]
) -> Array:
    """Combines each node's value with those of all its ancestors, by pointer jumping."""
    if parents.shape[1] < 2:
        return values

    def jump(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        folded, above = carry
        has_more = (above != ROOT).reshape(above.shape + (1,) * (folded.ndim - 2))
        folded = jnp.where(has_more, combine(pick(folded, above), folded), folded)
        return folded, jnp.where(above != ROOT, pick(above, above), ROOT)

    return lax.fori_loop(0, (parents.shape[1] - 1).bit_length(), jump, (values, parents))[0]


def with_root(values: Array, root: Array | int | float | bool) -> Array:
    """Puts the root's entry in front, so that slot `i` is found at `i + 1`."""
    column = jnp.broadcast_to(jnp.asarray(root, values.dtype), values.shape[:1])
    return jnp.concatenate([column[:, None], values], 1)


@pytree
class Shape:
    """The structure of a proposal, with the root at index 0."""

    lineage: Bool[Array, "B N+1 N"]
    """Which slots lie on the path to each node, the node included."""

    @classmethod
    def of(cls, proposal: Proposal) -> "Shape":
        batch, slots = proposal.tokens.shape
        if proposal.is_chain:
            chain = jnp.tri(slots + 1, slots, -1, dtype=bool)
            return cls(jnp.broadcast_to(chain, (batch, slots + 1, slots)))
        itself = jnp.broadcast_to(jnp.eye(slots, dtype=bool), (batch, slots, slots))
        lineage = fold_paths(jnp.logical_or, itself, proposal.parents)
        return cls(jnp.pad(lineage, ((0, 0), (1, 0), (0, 0))))

    @property
    def depths(self) -> Int[Array, "B N+1"]:
        return self.lineage.sum(-1, dtype=jnp.int32)

    def path(self, node: Int[Array, " B"], size: int) -> Int[Array, "B size"]:
        """The slots from the root's child down to `node`."""
        # The slot at depth `d + 1` is preceded by all the slots whose rank is at most `d`.
        rank = jnp.cumsum(pick(self.lineage, node + 1), 1)
        return (rank[:, None, :] <= jnp.arange(size)[None, :, None]).sum(-1, dtype=jnp.int32)
