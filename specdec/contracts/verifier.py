"""The `Verifier` contract: deciding which draft tokens are accepted."""

import abc

from jaxtyping import Array, Int

from specdec.contracts.distributions import Distributions
from specdec.contracts.drafter import Drafter
from specdec.contracts.noise import Noise
from specdec.contracts.sampling import Sampling
from specdec.contracts.trees import Proposal
from specdec.pytrees import pytree


@pytree
class Outcome:
    """A verdict: the deepest accepted slot, or `ROOT`, and the token that follows it."""

    node: Int[Array, " B"]
    token: Int[Array, " B"]


class Verifier(abc.ABC):
    """A rule of acceptance. Subclasses are `@pytree` classes, and know no model."""

    @property
    def exact(self) -> bool:
        """Whether the output follows the target's distribution."""
        return True

    @property
    def shares_noise(self) -> bool:
        """Whether noise is keyed by position alone. Rejection rules need it fresh every round."""
        return False

    def check(self, drafter: Drafter) -> None:  # noqa: B027
        """Raises `SpecdecError` if this rule cannot judge `drafter`."""

    def draft_sampling(self, sampling: Sampling) -> Sampling:
        """The settings that drafters are given."""
        return sampling

    @abc.abstractmethod
    def verify(self, proposal: Proposal, target: Distributions, noise: Noise) -> Outcome:
        """Picks a path of `proposal.candidates`, and the token after it."""
