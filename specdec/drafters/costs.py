"""What passes cost on this device, for drafters that weigh tokens against time."""

import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specdec.contracts import Cache, Model, Nodes
from specdec.decoding.hosts import from_first_host
from specdec.errors import SpecdecError, check_integer
from specdec.pytrees import pytree, static

_WIDTHS = (1, 2, 4, 6, 8, 12, 16)
_CACHED_TOKENS = 64
_PACE_MEMORY = 0.95


@pytree
class Costs:
    """Times in units of one plain decoding step.

    Attributes:
        widths: The target's pass over the root and 0, 1, 2, ... guesses a row. Wider passes are
            extrapolated in proportion.
        draft_step: One pass of the draft model.
        batch_size: The rows that they were measured with. For another batch they are rescaled, as
            if only a pass's total of tokens mattered. None takes them as they are.
    """

    widths: Float[Array, " W"]
    draft_step: float = 0.0
    batch_size: int | None = static(default=None)

    def __post_init__(self) -> None:
        if any(isinstance(value, jax.core.Tracer) for value in vars(self).values()):
            return
        widths = np.asarray(self.widths, np.float32)
        valid = widths.ndim == 1 and widths.size and np.isfinite(widths).all() and widths.min() > 0
        if not (valid and 0 <= self.draft_step < np.inf):
            raise SpecdecError(
                "Costs need a list of positive pass times and a draft step of at least 0. "
                "Costs.measure(target, draft) makes them."
            )
        object.__setattr__(self, "widths", widths)
        object.__setattr__(self, "draft_step", float(self.draft_step))

    @classmethod
    def measure(
        cls, target: Model, draft: Model | None = None, *, batch_size: int = 1, repeats: int = 2
    ) -> "Costs":
        """Times real passes, up to the width at which one costs three plain steps."""
        check_integer("batch_size", batch_size, 1)
        check_integer("repeats", repeats, 1)

        def agreed(seconds: float) -> float:
            return float(from_first_host(target, np.array(seconds)))

        timer = pass_timer(target, batch_size, _WIDTHS[-1])
        found: dict[int, float] = {}
        # Whole sweeps, so that a slow spell does not spoil every reading of one width.
        for _ in range(repeats):
            for width in _WIDTHS:
                found[width] = min(agreed(timer(width)), found.get(width, np.inf))
                if found[width] > 3 * found[1]:
                    break
        # A narrower pass cannot really be slower, so the faster reading is the better one.
        seconds = np.minimum.accumulate(list(found.values())[::-1])[::-1]
        every = np.arange(1, _WIDTHS[-1] + 1)
        widths = np.interp(every, list(found), seconds) * np.maximum(every / max(found), 1)
        step = 0.0
        if draft is not None:
            timer = pass_timer(draft, batch_size, 1)
            step = agreed(min(timer(1) for _ in range(2 * repeats)))
        return cls(widths / seconds[0], step / seconds[0], batch_size)  # type: ignore[arg-type]

    def of_pass(self, guesses: Int[Array, "..."], batch: int) -> Float[Array, "..."]:
        """The cost of checking that many guesses in each of `batch` rows."""
        widths, scale = jnp.asarray(self.widths), batch / (self.batch_size or batch)

        def at(tokens: Array | float) -> Array:
            index = jnp.minimum(jnp.ceil(tokens).astype(jnp.int32), len(widths)) - 1
            return widths[index] * jnp.maximum(tokens / len(widths), 1)

        return at((guesses + 1) * scale) * widths[0] / at(scale)


@pytree
class Pace:
    """Recent tokens per unit of cost: what a row gives up by spending time on a guess."""

    tokens: Float[Array, " B"]
    cost: Float[Array, " B"]

    @classmethod
    def start(cls, batch: int) -> "Pace":
        return cls(jnp.full(batch, 4.0, jnp.float32), jnp.full(batch, 2.0, jnp.float32))

    @property
    def rate(self) -> Float[Array, " B"]:
        return jnp.maximum(self.tokens / self.cost, 1)

    def after(self, tokens: Array, cost: Array) -> "Pace":
        return Pace(_PACE_MEMORY * self.tokens + tokens, _PACE_MEMORY * self.cost + cost)


@functools.partial(jax.jit, static_argnames=("batch", "slots"))
def _filled_cache(model: Model, batch: int, slots: int) -> Cache:
    cache = model.init_cache(batch, _CACHED_TOKENS, max(slots, _CACHED_TOKENS))
    return model.commit(cache, jnp.full(batch, _CACHED_TOKENS))


@functools.partial(jax.jit, donate_argnames="cache")
def _one_pass(model: Model, cache: Cache, tokens: Array, live: int) -> tuple[Array, Cache]:
    rows = jnp.zeros(tokens.shape[0], jnp.int32)
    nodes = Nodes.chain(tokens, rows + _CACHED_TOKENS, rows + live)
    scores, cache = model.extend(cache, nodes)
    return scores.logits.max(), cache


def pass_timer(model: Model, batch: int, widest: int) -> Callable[[int], float]:
    """A function that gives the seconds of one pass over that many tokens a row."""
    cache = _filled_cache(model, batch, widest)
    warm: set[int] = set()

    def run(slots: int, live: int) -> float:
        nonlocal cache
        tokens = np.arange(batch * slots, dtype=np.int32).reshape(batch, slots) % model.vocab_size
        began = time.perf_counter()
        _, cache = jax.block_until_ready(_one_pass(model, cache, tokens, live))
        return time.perf_counter() - began

    def seconds(width: int) -> float:
        # The native kernels skip dead slots, so one compilation serves many widths.
        slots = min(widest, max(width, widest // batch)) if model.skips_dead_tokens else width
        if slots not in warm:
            warm.add(slots)
            run(slots, 0)
        return run(slots, width)

    return seconds
