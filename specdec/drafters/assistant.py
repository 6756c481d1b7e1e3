"""A draft tree from a Gemma 4 assistant."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.contracts import Context, Nodes, Proposal
from specdec.drafters.common.head_based import HeadBased
from specdec.drafters.common.tree_growth import Children, Frontier, grow
from specdec.ops.rows import pick
from specdec.pytrees import pytree

_Hidden = Float[Array, "B T H"]
_Carry = tuple[_Hidden, Int[Array, "B W D"]]


@pytree
class Assistant(HeadBased):
    """Drafts token by token from the target's own KV cache. The fields are those of `Eagle`.

    Draft tokens do not see each other, so the tree needs no cache and no mask.
    """

    kind = "assistant"

    def propose(self, state: None, context: Context) -> tuple[Proposal, None]:
        target, length = context.target, context.history.length

        def children(
            before: _Hidden,
            tokens: Int[Array, "B W"],
            count: Array,
            depth: Array | int,
            paths: Array,
        ) -> tuple[Children, _Carry]:
            nodes = Nodes.chain(tokens, length - 1, count)
            logits, features = self.heads.step(target, context.cache, before, nodes)
            return self._children(logits, length + depth, context, paths), (features, paths)

        def expand(carry: _Carry, frontier: Frontier) -> tuple[Children, _Carry]:
            before, paths = pick(carry[0], frontier.origins), frontier.paths(carry[1])
            return children(before, frontier.tokens, frontier.count, frontier.depth, paths)

        before = self.heads.target_features(target, self._before_root(context))
        count = jnp.int32(context.room > 1)
        paths = self._root_paths(context)
        first, (features, _) = children(before, context.history.last(1), count, 0, paths[:, :1])
        carry = jnp.repeat(features, self.beam, 1), paths
        return grow(self, first, expand, self._has_room(context), carry, self.beam)[0], state
