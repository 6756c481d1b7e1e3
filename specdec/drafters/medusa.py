"""A draft tree from Medusa heads."""

import jax.numpy as jnp
from jaxtyping import Array

from specdec.contracts import Context, Proposal
from specdec.drafters.common.children import shortlist
from specdec.drafters.common.head_based import HeadBased
from specdec.drafters.common.tree_growth import Children, Frontier, grow
from specdec.pytrees import pytree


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

    def propose(self, state: None, context: Context) -> tuple[Proposal, None]:
        logits = self.heads.logits(context.target, self._before_root(context))[:, 0]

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

        paths = self._root_paths(context)
        first = level(0, paths[:, :1])
        return grow(self, first, expand, self._has_room(context), paths, self.beam)[0], state
