"""A plain function as a drafter."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specdec.contracts import MOST_SLOTS, Context, Drafter, Proposal, State
from specdec.errors import SpecdecError, set_integer
from specdec.pytrees import pytree, static


@pytree
class Function(Drafter):
    """Drafts with `guess(tokens, count)`, a JAX function of one row's history.

    Attributes:
        guess: Gets the text in a buffer of which the first `count` entries are real, and returns
            `length` ids. The draft ends at the first negative one. Define it once: each new
            function object compiles again.
        length: How many ids it returns.
    """

    guess: Callable[[Int[Array, " C"], Int[Array, ""]], Int[Array, " N"]] = static()
    length: int = static(default=4)

    branches = False

    def __post_init__(self) -> None:
        if not callable(self.guess):
            raise SpecdecError("guess must be a function of (tokens, count).")
        set_integer(self, "length", 1, MOST_SLOTS)

    @property
    def slots(self) -> int:
        return self.length

    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        history = context.history
        tokens = jax.vmap(lambda *row: jnp.asarray(self.guess(*row)))(
            history.tokens, history.length
        )
        if tokens.shape[1:] != (self.length,):
            raise SpecdecError(
                f"The function returns shape {tokens.shape[1:]}, but length is {self.length}."
            )
        return Proposal.chain(tokens, jnp.cumprod(tokens >= 0, 1).sum(1)), state
