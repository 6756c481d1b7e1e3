"""What the drafters with trained heads share."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts import Context, Model
from specdec.drafters.common.acceptance import acceptance_probs
from specdec.drafters.common.tree_growth import SHORTLIST, Children, TreeDrafter, shortlist
from specdec.errors import SpecdecError, set_integer
from specdec.ops.rows import pick
from specdec.pytrees import pytree, static


@pytree
class HeadBased(TreeDrafter):
    """Grows a draft tree from the target's last hidden state."""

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
        super().__post_init__()
        set_integer(self, "branching", 1, min(SHORTLIST, self.heads.config.vocab_size))
        set_integer(self, "beam", 1, 64)

    @property
    def taps(self) -> tuple[int, ...]:
        return (self.heads.config.layers,)

    def check(self, target: Model) -> None:
        self.heads.check(target)

    def _children(
        self, logits: Float[Array, "B W V"], position: Int[Array, " B"], context: Context
    ) -> Children:
        """The best draft tokens for `position`, chosen with the target's noise if it is shared."""
        scores, ids = shortlist(logits, context.sampling, context.noise, position)
        probs, order = lax.top_k(acceptance_probs(scores, context.sampling), self.branching)
        # A row with room for only one token gets that as its bonus token, so it drafts nothing.
        probs = jnp.where(context.room[:, None, None] > 1, probs.reshape(*logits.shape[:2], -1), 0)
        return Children(pick(ids, order).reshape(probs.shape), probs)
