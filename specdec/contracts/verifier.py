"""The `Verifier` contract: deciding which draft tokens are accepted."""

import abc

from jaxtyping import Array, Float, Int

from specdec.contracts.distributions import Distributions
from specdec.contracts.drafter import Drafter
from specdec.contracts.noise import Noise
from specdec.contracts.sampling import Sampling
from specdec.contracts.trees import Proposal
from specdec.pytrees import pytree


@pytree
class Outcome:
    """The result of verification. The round emits the path to `node`, and then `token`.

    Attributes:
        node: The slot of the last accepted draft token, or `ROOT` (-1) if none is accepted. All of
            its ancestors are accepted with it.
        token: The token that follows `node`. After a rejection it replaces the draft token. After
            a fully accepted path it is the bonus token, which the same forward pass has paid for.
    """

    node: Int[Array, " B"]
    token: Int[Array, " B"]


class Verifier(abc.ABC):
    """An acceptance rule: it decides which draft tokens stay, and which token comes after them.

    A subclass is a `@pytree` class that defines `verify` and declares `exact`. It sees no model and
    keeps no state between rounds. Its fields are traced unless they are `static()`, so changing a
    threshold compiles nothing. `specdec.testing.check_verifier` tests this contract.

    In shapes, `B` is the batch, `N` the drafter's slots and `V` the vocabulary.
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # Exactness is a claim about one rule with one kind of noise. A class that replaces either,
        # itself or through a mixin, goes back to the undeclared default.
        names = {"exact", "verify", "shares_noise"}
        if "exact" not in next(vars(base) for base in cls.__mro__ if names & set(vars(base))):
            cls.exact = Verifier.exact  # type: ignore[method-assign]

    @property
    def exact(self) -> bool:
        """Whether the output follows the target's distribution, whatever the drafter proposes.

        Declare it with `exact = True` or `exact = False` in the class, or with a property. It
        becomes `result.exact`. A verifier that does not declare it gets a warning and counts as
        lossy. A subclass that overrides `verify` or `shares_noise` must declare it again.
        """
        return False

    @property
    def shares_noise(self) -> bool:
        """Whether drafter and verifier get the same noise, keyed by seed and position alone.

        A rule that accepts on equality sets `shares_noise = True`. If it is also exact, it promises
        the very tokens of plain decoding for each seed. Drafters then leave out `log_probs`.

        Rejection sampling needs noise that is independent of the draft, and keeps the default. Each
        round and each `noise.fork(label)` is then independent of all others.
        """
        return False

    def check(self, drafter: Drafter) -> None:  # noqa: B027
        """Refuses a drafter that this rule cannot verify. Runs on the host, before compilation.

        Args:
            drafter: The outermost drafter. Unless `drafter.branches`, it proposes only chains.

        Raises:
            SpecdecError: If the two do not fit, with the cause and the remedy.
        """

    def draft_sampling(self, sampling: Sampling) -> Sampling:
        """Chooses the sampling settings that drafters find in their context. Runs under `jit`.

        Args:
            sampling: The target's settings, which stay as they are.

        Returns:
            By default, the same settings. A draft model's own `sampling` takes precedence.
        """
        return sampling

    def verify_with_logprobs(
        self, proposal: Proposal, target: Distributions, noise: Noise
    ) -> tuple[Outcome, Float[Array, "B N+1"] | None]:
        """`verify`, and what it has found of `sampled_logprobs`. Override it only to be faster.

        Returns:
            The outcome, and for the root and each accepted slot the entry of `target.log_probs`
            for the token that follows it. With None in their place, the loop computes those.
        """
        return self.verify(proposal, target, noise), None

    @abc.abstractmethod
    def verify(self, proposal: Proposal, target: Distributions, noise: Noise) -> Outcome:
        """Picks the accepted path of each row's proposal, and the token that follows it.

        It is called once a round, under `jit`, after the target's forward pass over the proposal.
        It must be pure, and a row's outcome must not depend on other rows. The loop applies EOS
        and the token limit afterwards, rolls the KV cache back, and ignores finished rows.

        Args:
            proposal: The draft tree. `tokens` and `parents` are `[B, N]`, and a parent is `ROOT` or
                an earlier slot. Only slots marked in `candidates` may be accepted. A row may have
                none, siblings may hold the same token, and `N` is 0 in plain decoding. `log_probs`
                is `[B, N, V]`: what each draft token was drawn from, given its earlier siblings.
                Where it is None, treat each draft token as drawn from a one-hot distribution.
            target: The target's distributions. For `node`, a `[B]` array of slots or `ROOT`,
                `target.log_probs(node)` is the `[B, V]` distribution of the token after that node,
                with the logits processors applied. It is one-hot in greedy decoding.
                `target.draw(node, noise)` samples from it.
            noise: The only source of randomness. The same noise gives the same numbers, so use
                `noise.fork(label)` with another label for each independent draw.

        Returns:
            An `Outcome` of two `[B]` integer arrays. Its `node` is `ROOT`, or a candidate whose
            ancestors are all candidates. Its `token` is an id in the vocabulary, and is always
            emitted: a round yields one token more than it accepts, even if the proposal is empty.
        """
