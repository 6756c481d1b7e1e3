"""The `Drafter` contract: proposing draft tokens, and learning what became of them."""

import abc
from typing import Any

from jaxtyping import Array, Float, Int

from specdec.contracts.distributions import Distributions
from specdec.contracts.history import History
from specdec.contracts.model import Cache, Model
from specdec.contracts.noise import Noise
from specdec.contracts.sampling import Sampling
from specdec.contracts.trees import Proposal
from specdec.pytrees import pytree, static

State = Any


@pytree
class Context:
    """All that a drafter may know about the decode."""

    history: History
    room: Int[Array, " B"]
    """How many more tokens each row may get. 0 marks a row whose state should rest."""
    settled: Int[Array, " B"]
    """How much of the history is final: all of it, unless the target is itself a draft."""
    sampling: Sampling
    noise: Noise
    target: Model
    cache: Cache
    """The target's cache."""
    taps: tuple[Float[Array, "B T H"], ...] = ()
    """In `init`, the hidden states that the drafter asked for, at all but a prompt's last token."""
    horizon: int = static(default=0)
    """The most tokens by which the history can run ahead of `settled`."""


@pytree
class Review:
    """What became of a proposal. In `logits` and `taps`, the root is 0 and slot `i` is `i + 1`."""

    proposal: Proposal
    """What the target scored. A combinator may have merged the drafter's own proposal into it."""
    slots: Int[Array, "B own"]
    """Where each slot of the drafter's own proposal went, or -1 if it was not scored."""
    path: Int[Array, "B D"]
    accepted: Int[Array, " B"]
    """How many entries of `path` were accepted."""
    distributions: Distributions
    taps: tuple[Float[Array, "B N+1 H"], ...] = ()

    @property
    def logits(self) -> Float[Array, "B N+1 V"]:
        return self.distributions.logits


class Drafter(abc.ABC):
    """A way of guessing. Subclasses are `@pytree` classes; their state is any pytree."""

    @property
    @abc.abstractmethod
    def slots(self) -> int:
        """The static size `N` of every proposal."""

    @property
    def depth(self) -> int:
        """The longest path that can be accepted."""
        return self.slots

    @property
    def branches(self) -> bool:
        """False promises that every proposal is a `Proposal.chain`."""
        return True

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's hidden states that this drafter reads."""
        return ()

    def check(self, target: Model) -> None:  # noqa: B027
        """Raises `SpecdecError` if this cannot draft for `target`. Runs on the host."""

    def init(self, context: Context) -> State:
        """The state before the first round, when the history is the prompt."""
        return None

    @abc.abstractmethod
    def propose(self, state: State, context: Context) -> tuple[Proposal, State]:
        """Guesses what follows the history."""

    def observe(self, state: State, context: Context, review: Review) -> State:
        """Learns from a round. The history already includes the round's tokens."""
        return state

    def report(self, state: State) -> dict[str, Array]:
        """Arrays with a leading batch axis, for `result.stats.drafter`."""
        return {}
