"""From logits to tokens: the logits processors that target and drafters share."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts.history import History
from specdec.contracts.noise import Noise
from specdec.errors import set_integer, set_number
from specdec.ops.reductions import at_token, first_argmax, log_normalizer, smallest_cover
from specdec.pytrees import pytree

_LARGEST = float(jnp.finfo(jnp.float32).max)
_WHOLE_MASS = 2**30
# Below this, float32 flushes a temperature or its inverse.
_COLDEST = 1e-30
_T = TypeVar("_T")


def by_row(value: Any, like: Array) -> Array:
    """A setting, shaped to broadcast against `like`. Each row may fill a run of its first axis."""
    value = jnp.asarray(value)
    if value.ndim == 0:
        return value
    return jnp.repeat(value, len(like) // len(value)).reshape(-1, *[1] * (like.ndim - 1))


@pytree
class Sampling:
    """The settings of the logits processors. The default is greedy.

    They run in the order penalty, temperature, top-k, top-p, min-p, as in transformers. Ties
    at a filter's edge are all kept, and greedy ties go to the lowest id. The values are traced,
    so changing one compiles nothing. One that is out of range raises `SpecdecError`.

    Inside the loop, each has a value for every row, and the methods follow that.

    Attributes:
        temperature: 0 is greedy.
        top_k: Keep this many tokens. 0 keeps all.
        top_p: Keep the fewest tokens whose probability reaches this.
        min_p: Keep tokens with at least this share of the top probability.
        repetition_penalty: Divides the positive and multiplies the negative logits of tokens that
            occur in the prompt or the output.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        set_number(self, "temperature", 0, 1e6)
        set_integer(self, "top_k", 0)
        set_number(self, "top_p", 1e-9, 1)
        set_number(self, "min_p", 0, 1)
        set_number(self, "repetition_penalty", 1e-6, 1e6)

    def penalized(
        self, logits: Float[Array, "B V"], history: History, path: Int[Array, "B N"]
    ) -> Float[Array, "B V"]:
        """Applies the repetition penalty, and makes every logit finite. NaN becomes the lowest.

        Args:
            logits: `[B, V]` raw logits.
            history: The text, all of whose tokens are penalized.
            path: `[B, N]` draft tokens after the history that are penalized too, padded with -1.

        Returns:
            `[B, V]` logits for `log_probs` or `perturbed`.
        """
        size = logits.shape[-1]

        def penalize(logits: Array) -> Array:
            text = history.window(jnp.zeros_like(history.length), history.tokens.shape[1])
            used = jnp.concatenate([text, path], 1)
            seen = jax.vmap(lambda ids: jnp.zeros(size, bool).at[ids].set(True, mode="drop"))(
                jnp.where(used < 0, size, used)
            )
            penalty = by_row(self.repetition_penalty, logits)
            return jnp.where(
                seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits
            )

        logits = lax.cond(jnp.any(self.repetition_penalty != 1), penalize, lambda x: x, logits)
        return jnp.where(jnp.isnan(logits), -_LARGEST, jnp.clip(logits, -_LARGEST, _LARGEST))

    def log_probs(self, penalized: Float[Array, "B V"]) -> Float[Array, "B V"]:
        """Applies the temperature and the filters, and normalizes.

        Args:
            penalized: `[B, V]` from `penalized`.

        Returns:
            `[B, V]` log-probabilities, with `-inf` for tokens that were filtered out. The greedy
            distribution is one-hot.
        """

        def sampled(logits: Array) -> Array:
            kept = self.filtered(logits)
            return kept - log_normalizer(kept)[:, None]

        def greedy(logits: Array) -> Array:
            chosen = jnp.arange(logits.shape[-1]) == first_argmax(logits)[:, None]
            return jnp.where(chosen, jnp.zeros_like(logits), -jnp.inf)

        return self.either(greedy, sampled, penalized)

    def perturbed(
        self, penalized: Float[Array, "B V"], noise: Noise, position: Int[Array, " B"]
    ) -> Float[Array, "B V"]:
        """Applies the temperature and the filters, and adds Gumbel noise.

        Args:
            penalized: `[B, V]` from `penalized`.
            noise: With the target's shared noise, a drafter draws as the target will.
            position: `[B]` the position in the text of the token to be sampled.

        Returns:
            `[B, V]` scores, `log p + G` up to a constant in each row, whose argmax is a sample.
            When greedy, they are the input.
        """

        def sampled(logits: Array) -> Array:
            return self.filtered(logits) + noise.gumbel(position, logits.shape[-1])

        return self.either(lambda same: same, sampled, penalized)

    def drawn(
        self, penalized: Float[Array, "B V"], noise: Noise, position: Int[Array, " B"]
    ) -> tuple[Int[Array, " B"], Float[Array, " B"]]:
        """The argmax of `perturbed` and its entry of `log_probs`, with the filters run once."""

        def sampled(logits: Array) -> tuple[Array, Array]:
            kept = self.filtered(logits)
            token = first_argmax(kept + noise.gumbel(position, logits.shape[-1]))
            return token, at_token(kept, token) - log_normalizer(kept)

        def greedy(logits: Array) -> tuple[Array, Array]:
            return first_argmax(logits), jnp.zeros(len(logits), logits.dtype)

        return self.either(greedy, sampled, penalized)

    def either(self, greedy: Callable[..., _T], sampled: Callable[..., _T], *operands: Any) -> _T:
        """The result of `greedy` in the greedy rows, and of `sampled` in the others.

        Both get the operands, and return arrays with the rows on their first axis. If all rows are
        greedy, `sampled` does not run.
        """

        def mixed(*operands: Any) -> _T:
            def choose(first: Array, second: Array) -> Array:
                return jnp.where(by_row(self.greedy_rows, first), first, second)

            return jax.tree.map(choose, greedy(*operands), sampled(*operands))

        otherwise = mixed if jnp.ndim(self.temperature) else sampled
        return lax.cond(self.is_greedy, greedy, otherwise, *operands)

    @property
    def logit_scale(self) -> Array:
        """The factor that brings `perturbed` back to the scale of the logits."""
        return jnp.where(self.greedy_rows, 1.0, self.temperature)

    @property
    def is_greedy(self) -> Array:
        """Whether the temperature is 0 in all rows. It is a traced scalar, for `lax.cond`."""
        return self.greedy_rows.all()

    @property
    def greedy_rows(self) -> Array:
        """Whether the temperature is 0, in the shape of `temperature`."""
        return jnp.asarray(self.temperature) < _COLDEST

    def filtered(self, logits: Array) -> Array:
        """Applies temperature, top-k, top-p and min-p to finite `[B, V]` logits.

        The temperature must be above 0. The result is `log p` up to a constant in each row: 0 for
        the top token, and `-inf` for tokens that were filtered out.
        """

        def each(setting: Any) -> Array:
            return by_row(setting, logits[:, 0])

        def cut(gaps: Array, widest: Array, is_on: Any = True) -> Array:
            return jnp.where(gaps <= jnp.where(is_on, widest, jnp.inf)[..., None], gaps, jnp.inf)

        def top_k(gaps: Array) -> Array:
            ones = jnp.ones(gaps.shape, jnp.int32)
            return cut(gaps, smallest_cover(gaps, ones, each(self.top_k)), each(self.top_k) > 0)

        def top_p(gaps: Array) -> Array:
            probs = jnp.exp(-gaps - log_normalizer(-gaps)[:, None])
            # Integer masses add up to the same total in any order, so the batch cannot matter.
            mass = jnp.rint(probs * _WHOLE_MASS).astype(jnp.int32)
            share = each(self.top_p)
            needed = jnp.ceil(share * mass.sum(-1).astype(jnp.float32)).astype(jnp.int32)
            return cut(gaps, smallest_cover(gaps, mass, needed), share < 1)

        # A gap is the distance below the top logit. Each filter sets the gaps it drops to infinity.
        gaps = (logits.max(-1, keepdims=True) - logits) / by_row(self.logit_scale, logits)
        gaps = lax.cond(jnp.any(self.top_k > 0), top_k, lambda same: same, gaps)
        gaps = lax.cond(jnp.any(self.top_p < 1), top_p, lambda same: same, gaps)
        return -cut(gaps, -jnp.log(each(self.min_p).astype(jnp.float32)))
