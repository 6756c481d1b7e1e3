"""What the drafters with trained heads share."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts import MOST_SLOTS, Context, Drafter, Model
from specdec.drafters.common.acceptance import agreement
from specdec.drafters.common.tree_growth import Children
from specdec.errors import SpecdecError, set_integer
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static

_SHORTLIST = 64


@pytree
class HeadBased(Drafter):
    """Grows a tree from the target's last hidden state."""

    kind: ClassVar[str]

    heads: Any
    nodes: int = static(default=7)
    length: int = static(default=5)
    branching: int = static(default=3)
    beam: int = static(default=3)

    def __post_init__(self) -> None:
        if getattr(self.heads, "kind", None) != self.kind:
            raise SpecdecError(
                f"{type(self).__name__} needs {self.kind} heads, not {type(self.heads).__name__}. "
                f"Train them with objective={self.kind!r}, and open the folder with specdec.load."
            )
        set_integer(self, "nodes", 1, MOST_SLOTS)
        set_integer(self, "length", 1, 64)
        set_integer(self, "branching", 1, min(_SHORTLIST, self.heads.config.vocab_size))
        set_integer(self, "beam", 1, 64)

    @property
    def slots(self) -> int:
        return self.nodes

    @property
    def depth(self) -> int:
        return min(self.length, self.nodes)

    @property
    def taps(self) -> tuple[int, ...]:
        return (self.heads.config.layers,)

    def check(self, target: Model) -> None:
        self.heads.check(target)

    def _children(
        self, logits: Float[Array, "B W V"], position: Int[Array, " B"], context: Context
    ) -> Children:
        """The best guesses for the token at `position`, with the target's noise if it is shared."""
        sampling, (batch, width, size) = context.sampling, logits.shape
        top, ids = lax.top_k(logits.reshape(-1, size), min(_SHORTLIST, size))

        def sampled() -> Array:
            if not context.noise.shared:
                return sampling.filtered(top)
            noise = pick(context.noise.gumbel(position, size), ids.reshape(batch, -1))
            return sampling.filtered(top) + noise.reshape(ids.shape)

        chances = agreement(lax.cond(sampling.is_greedy, lambda: top, sampled), sampling)
        chances, order = lax.top_k(chances, self.branching)
        chances = jnp.where(context.room[:, None, None] > 1, chances.reshape(batch, width, -1), 0)
        return Children(pick(ids, order).reshape(chances.shape), chances)
