"""A draft tree from Medusa heads."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from specdec.contracts import Context, Proposal, Review
from specdec.contracts.trees import with_root
from specdec.drafters.common.children import shortlist
from specdec.drafters.common.head_based import HeadBased
from specdec.drafters.common.tree_growth import Children, Frontier, grow
from specdec.ops.rows import pick
from specdec.pytrees import pytree

_Hidden = Float[Array, "B H"]


@pytree
class Medusa(HeadBased):
    """Each head drafts one position, whatever comes before it (Cai et al., arXiv 2401.10774).

    The tree is the likeliest one of each round, instead of the paper's fixed one.

    Attributes:
        heads: What `training.Medusa` trained for the target, from `specdec.load`.
        nodes: The most draft tokens a round.
        length: The greatest depth, up to the number of heads.
        branching: Children a node.
        beam: Nodes of each level that get children.
    """

    kind = "medusa"

    @property
    def depth(self) -> int:
        return min(super().depth, self.heads.count)

    def init(self, context: Context) -> _Hidden:
        """The state is the hidden state that predicted the history's last token."""
        return pick(context.taps[0], context.history.length - 2)

    def propose(self, state: _Hidden, context: Context) -> tuple[Proposal, _Hidden]:
        logits = self.heads.logits(context.target, state[:, None])[:, 0]

        def level(depth: Array | int, paths: Array) -> Children:
            # The state predicted the root, so head `d` drafts position `length + d`, for any
            # parent. So one shortlist serves them all, unless a processor may forbid all of it.
            head, ids = logits[:, depth, None], None
            if not context.processors:
                head, listed = shortlist(head)
                ids = listed[:, 0]
            head = jnp.repeat(head, paths.shape[1], 1)
            return self._children(head, context.history.length + depth, context, paths, ids)

        def expand(paths: Array, frontier: Frontier) -> tuple[Children, Array]:
            paths = frontier.paths(paths)
            return level(frontier.depth, paths), paths

        def go_on(frontier: Frontier) -> Array:
            return frontier.depth < context.room - 1

        paths = self._root_paths(context)
        return grow(self, level(0, paths[:, :1]), expand, go_on, paths, self.beam)[0], state

    def observe(self, state: _Hidden, context: Context, review: Review) -> _Hidden:
        # The last accepted node, or else the root, is the one that predicted the bonus token.
        return pick(review.taps[0], pick(with_root(review.path + 1, 0), review.accepted))
