"""A draft tree from Medusa heads."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from specdec.contracts import Context, Proposal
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

        def level(depth: Array, width: int, paths: Array | None = None) -> Children:
            # The state predicted the root, so head `d` drafts position `length + d`, for any
            # parent.
            head, position = logits[:, depth, None], context.history.length + depth
            if paths is not None:
                return self._children(jnp.repeat(head, width, 1), position, context, paths)
            children = self._children(head, position, context)
            return jax.tree.map(lambda values: jnp.repeat(values, width, 1), children)

        def expand(paths: Array | None, frontier: Frontier) -> tuple[Children, Array | None]:
            paths = frontier.paths(paths)
            return level(frontier.depth, self.beam, paths), paths

        def go_on(frontier: Frontier) -> Array:
            return frontier.depth < context.room - 1

        first, paths = level(jnp.int32(0), 1), self._root_paths(context)
        return grow(self, first, expand, go_on, paths, self.beam)[0], state
