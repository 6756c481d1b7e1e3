"""Rules that accept more than the target would, and so change the output."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from specdec.contracts import Distributions, Noise, Outcome, Proposal, Verifier
from specdec.contracts.processor import LOWEST
from specdec.decoding.verifiers.match import descend
from specdec.decoding.verifiers.rejection import reject
from specdec.errors import set_number
from specdec.ops.reductions import log_normalizer
from specdec.ops.rows import pick
from specdec.pytrees import pytree


def _accept_above(
    proposal: Proposal, target: Distributions, noise: Noise, floor: Callable[[Array], Array]
) -> Outcome:
    """Takes the likeliest child whose logit reaches `floor(logits)`, else the target's token."""

    def choose(node: Array, children: Array) -> Array:
        own = target.draw(node, noise)
        if children.shape[1] == 0:
            return own
        logits = target.penalized(node)
        offered = pick(logits, proposal.tokens)
        passing = children & (offered >= floor(logits)[:, None])
        if target.processors:  # A ban holds even where the floor is `-inf`.
            passing &= offered > LOWEST
        best = pick(proposal.tokens, jnp.where(passing, offered, -jnp.inf).argmax(1))
        return jnp.where(passing.any(1), best, own)

    return descend(
        proposal, lambda node, children: (choose(node, children), jnp.zeros_like(node, jnp.float32))
    )[0]


@pytree
class Lenient(Verifier):
    """Lossy. Accepts with probability `min(1, p / (lenience * q))` (Leviathan et al.).

    After a rejection it draws from the usual residual `(p - q)+`, so on a chain no token comes out
    with a probability above `p / lenience`. When greedy, it accepts a token that has at least
    `lenience` times the top probability.
    """

    lenience: float = 0.5

    exact = False

    def __post_init__(self) -> None:
        set_number(self, "lenience", 1e-9, 1.0)

    def verify(self, proposal: Proposal, target: Distributions, noise: Noise) -> Outcome:
        def floor(logits: Array) -> Array:
            return logits.max(-1) + jnp.log(self.lenience)

        return target.sampling.either(
            lambda: _accept_above(proposal, target, noise, floor),
            lambda: reject(proposal, target, noise, self.lenience),
        )


@pytree
class Threshold(Verifier):
    """Lossy. Accepts a draft token that the target gives at least `probability`, or draws itself.

    The probability is taken before temperature and filters.
    """

    probability: float = 0.1

    exact = False
    shares_noise = True

    def __post_init__(self) -> None:
        set_number(self, "probability", 0.0, 1.0)

    def verify(self, proposal: Proposal, target: Distributions, noise: Noise) -> Outcome:
        def floor(logits: Array) -> Array:
            return log_normalizer(logits) + jnp.log(self.probability)

        return _accept_above(proposal, target, noise, floor)
