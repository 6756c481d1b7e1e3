"""What the drafters with trained heads share."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.contracts import Context, Model
from specdec.drafters.common.children import SHORTLIST, children_of
from specdec.drafters.common.tree_growth import Children, Frontier, TreeDrafter
from specdec.errors import SpecdecError, set_integer
from specdec.models.heads import DraftHead
from specdec.pytrees import pytree, static


@pytree
class HeadBased(TreeDrafter):
    """Grows a draft tree from the target's hidden states."""

    kind: ClassVar[str]
    other_kinds: ClassVar[tuple[str, ...]] = ()
    """The kinds of head that it also takes."""

    heads: Any
    nodes: int = static(default=7)
    length: int = static(default=5)
    branching: int = static(default=3)
    beam: int = static(default=3)

    def __post_init__(self) -> None:
        if not self.takes(self.heads):
            raise SpecdecError(
                f"{type(self).__name__} needs {self.kind} heads, not {type(self.heads).__name__}. "
                f"Train them with objective={self.kind!r}, and open the folder with specdec.load."
            )
        super().__post_init__()
        set_integer(self, "branching", 1, min(SHORTLIST, self.heads.config.vocab_size))
        set_integer(self, "beam", 1, 64)

    @classmethod
    def takes(cls, heads: Any) -> bool:
        return getattr(heads, "kind", None) in (cls.kind, *cls.other_kinds)

    @property
    def branches(self) -> bool:
        return self.branching > 1

    @property
    def taps(self) -> tuple[int, ...]:
        return self.heads.taps if isinstance(self.heads, DraftHead) else (self.heads.config.layers,)

    def check(self, target: Model) -> None:
        self.heads.check(target)

    def _states(
        self, context: Context, start: Array, count: Array, width: int
    ) -> tuple[Array, ...]:
        """The target's hidden states that the head reads. See `Taps.window`."""
        assert context.hidden is not None
        return context.hidden.window(self.taps, start, count, width)

    def _before_root(self, context: Context) -> Float[Array, "B 1 H"]:
        """The state that predicted the history's last token."""
        return self._states(context, context.history.length - 2, context.room, 1)[0]

    def _has_room(self, context: Context) -> Callable[[Frontier], Array]:
        """For `grow`: the last token that a row has room for will be the bonus token."""
        return lambda frontier: frontier.depth < context.room - 1

    def _root_paths(self, context: Context) -> Int[Array, "B W D"]:
        """Empty paths for a whole beam."""
        return jnp.full((len(context.room), self.beam, self.depth), -1, jnp.int32)

    def _children(
        self,
        logits: Float[Array, "B W V"],
        position: Int[Array, " B"],
        context: Context,
        paths: Int[Array, "B W D"] | None = None,
        token_ids: Int[Array, "B V"] | None = None,
    ) -> Children:
        """`children_of`, for logits over the head's vocabulary. Without `paths`, for the root."""
        if paths is None:
            paths = jnp.full((*logits.shape[:2], self.depth), -1, jnp.int32)
        if (own := getattr(self.heads, "token_ids", None)) is not None:
            token_ids = own[None]
        found = children_of(
            logits, paths, position, context, context.sampling, self.branching, token_ids=token_ids
        )
        # A row with room for only one token gets that as its bonus token, so it drafts nothing.
        return Children(found.tokens, jnp.where(context.room[:, None, None] > 1, found.probs, 0))
