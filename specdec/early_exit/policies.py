"""Rules that decide, token by token, whether the layers so far are enough."""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from specdec.early_exit.heads import ExitHeads
from specdec.errors import SpecdecError, set_integer, set_number
from specdec.models import Transformer
from specdec.models.heads import unit_scale
from specdec.models.layers import Hidden
from specdec.ops import ordered_sum
from specdec.ops.reductions import at_token, first_argmax
from specdec.pytrees import pytree, static

NEVER = 2.0
"""A threshold that no confidence reaches, even after its decay."""


@pytree
class Exit:
    """What a policy sees after `layer` layers. Entries of dead or exited tokens mean nothing."""

    model: Transformer
    """The whole transformer."""
    heads: ExitHeads | None
    """The exit heads, if the model has any."""
    layer: int = static()
    """How many layers have run. It is a Python integer."""
    hidden: Hidden
    """`[B, T, H]` each token's hidden state, before any final norm."""
    previous: Hidden
    """The state one layer earlier."""
    position: Int[Array, "B T"]
    """Each token's position in the text."""
    step: Int[Array, "B T"]
    """The place in the answer of the token that is being predicted, from 0."""
    keys: Key[Array, "B T"]
    """From the prompt's seed, the position and the layer. Independent of the sampling noise."""
    logits: Float[Array, "B T V"] | None
    """This exit's logits, through the tuned lens if there is one. None unless `reads_logits`."""
    earlier_logits: Float[Array, "B T V"] | None
    """The logits of the exit before this one. None at the first, and unless `reads_logits`."""
    proposed: Int[Array, "B T"] | None
    """The draft's next token, if the model has a draft."""
    confidence: Float[Array, "B T"] | None
    """The draft's probability of it."""


class Policy(abc.ABC):
    """Decides at each exit which tokens skip the remaining layers.

    Subclasses are `@pytree` classes. The three properties are read while tracing, so they may
    depend only on static fields.
    """

    @property
    def reads_logits(self) -> bool:
        """Whether `leaves` needs `Exit.logits`, which costs an output projection at every exit."""
        return False

    @property
    def needs_draft(self) -> bool:
        """Whether `leaves` needs `Exit.proposed`. `EarlyExit` takes a draft only if it does."""
        return False

    @property
    def part(self) -> str | None:
        """The part of the exit heads that `leaves` reads, such as "classifier", or None."""
        return None

    @abc.abstractmethod
    def leaves(self, at: Exit) -> Bool[Array, "B T"]:
        """Decides which tokens exit. It is traced under `jit` for each exit, except in prefill.

        A token's decision must not depend on the other tokens of the pass. Otherwise the output
        would change with the batch and with the drafter.

        Args:
            at: The tokens' states at this exit.

        Returns:
            `[B, T]` True for the tokens that exit here. Entries of dead or exited tokens are
            ignored.
        """


@pytree
class Confirm(Policy):
    """Emits the draft's token if the layers so far give it at least `threshold`.

    Attributes:
        measure: "lens" is the exit's probability of that token, and "probe" a trained probe's
            that the whole model would pick it. "draft" is the baseline: the draft's own.
    """

    threshold: float = 0.9
    measure: str = static(default="lens")

    needs_draft = True

    def __post_init__(self) -> None:
        set_number(self, "threshold", 0)
        _check_measure(self.measure, ("lens", "probe", "draft"))

    @property
    def reads_logits(self) -> bool:
        return self.measure == "lens"

    @property
    def part(self) -> str | None:
        return "probe" if self.measure == "probe" else None

    def leaves(self, at: Exit) -> Bool[Array, "B T"]:
        assert at.proposed is not None and at.confidence is not None
        confidence = at.confidence
        if self.measure == "lens":
            confidence = at_token(probabilities(at.logits), at.proposed)
        elif self.measure == "probe":
            assert at.heads is not None
            odds = at.heads.probe(at.model, at.layer, at.hidden, at.proposed, at.confidence)
            confidence = jax.nn.sigmoid(odds)
        return confidence >= self.threshold


@pytree
class Calm(Policy):
    """Exits once a confidence reaches the threshold (Schuster et al., arXiv 2207.07061).

    Attributes:
        measure: "margin" is the top probability less the second, "top" the top one, "cosine" that
            between the last two hidden states, and "classifier" a trained one's probability.
        decay: Token `t` needs `threshold * (0.9 + 0.1 * exp(-decay * t / horizon))`. CALM has 4.
        horizon: The longest answer that is expected.
    """

    threshold: float = 0.9
    measure: str = static(default="margin")
    decay: float = 0.0
    horizon: int = 256

    def __post_init__(self) -> None:
        set_number(self, "threshold", 0)
        set_number(self, "decay", 0)
        set_integer(self, "horizon", 1)
        _check_measure(self.measure, ("margin", "top", "cosine", "classifier"))

    @property
    def reads_logits(self) -> bool:
        return self.measure in ("margin", "top")

    @property
    def part(self) -> str | None:
        return "classifier" if self.measure == "classifier" else None

    def leaves(self, at: Exit) -> Bool[Array, "B T"]:
        share = 0.9 + 0.1 * jnp.exp(-self.decay * at.step / self.horizon)
        return self._confidence(at) >= self.threshold * share

    def _confidence(self, at: Exit) -> Float[Array, "B T"]:
        if self.measure == "classifier":
            assert at.heads is not None
            return jax.nn.sigmoid(at.heads.judge("classifier", at.layer, at.hidden))
        if self.measure == "cosine":
            now, before = (unit_scale(x.astype(jnp.float32)) for x in (at.hidden, at.previous))
            # Before the first layer there is nothing to compare with.
            return ordered_sum(now * before) / now.shape[-1] * (at.layer > 0)
        probs = probabilities(at.logits)
        if self.measure == "top":
            return probs.max(-1)
        is_top = jnp.arange(probs.shape[-1]) == first_argmax(probs)[..., None]
        return probs.max(-1) - jnp.where(is_top, 0, probs).max(-1)


@pytree
class Converged(Policy):
    """Exits once two consecutive exits' distributions overlap by at least `threshold`."""

    threshold: float = 0.9

    reads_logits = True

    def __post_init__(self) -> None:
        set_number(self, "threshold", 0)

    def leaves(self, at: Exit) -> Bool[Array, "B T"]:
        if at.earlier_logits is None:
            return jnp.zeros(at.position.shape, bool)
        shared = jnp.minimum(probabilities(at.logits), probabilities(at.earlier_logits))
        return ordered_sum(shared) >= self.threshold


@pytree
class Ponder(Policy):
    """Halts at each exit with a learned probability (Banino et al., arXiv 2107.05407).

    The seed decides, so even greedy answers depend on it.
    """

    part = "halting"

    def leaves(self, at: Exit) -> Bool[Array, "B T"]:
        assert at.heads is not None
        draws = jax.vmap(jax.vmap(jax.random.uniform))(at.keys)
        return draws < jax.nn.sigmoid(at.heads.judge("halting", at.layer, at.hidden))


def probabilities(logits: Array | None) -> Array:
    """A softmax that gives a token the same bits alone and in a block."""
    assert logits is not None, "the policy must say that it reads logits"
    odds = jnp.exp(logits - logits.max(-1, keepdims=True))
    return odds / ordered_sum(odds)[..., None]


def _check_measure(measure: object, choices: tuple[str, ...]) -> None:
    if not isinstance(measure, str) or measure not in choices:
        raise SpecdecError(f"measure must be one of {', '.join(choices)}, not {measure!r:.40}.")
