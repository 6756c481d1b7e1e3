"""What forward passes cost on this device, for drafters that weigh tokens against time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specdec.contracts import Model
from specdec.drafters.adaptive.pass_times import (
    fit_roofline,
    pass_seconds,
    rising_curve,
    roofline_curve,
)
from specdec.errors import SpecdecError, check_integer
from specdec.models.devices import device_facts
from specdec.models.traffic import bytes_read
from specdec.pytrees import pytree, static
from specdec.storage import timings

_WIDTHS = (1, 2, 4, 6, 8, 12, 16)
_DECAY = 0.95
MAX_TOKEN_COST = 0.8
"""If a draft token costs this many plain steps, even a right one gains little."""


@pytree
class Costs:
    """Times in units of one plain decoding step.

    Attributes:
        widths: The target's pass over the root and 0, 1, 2, ... draft tokens a row. Wider ones are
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
        try:
            widths = np.asarray(self.widths, np.float32)
            valid = widths.ndim == 1 and np.isfinite(widths).all() and widths.min() > 0
            valid = valid and bool(0 <= self.draft_step < np.inf)
        except (TypeError, ValueError):
            valid = False
        if not valid:
            raise SpecdecError(
                "Costs need a list of positive pass times and a draft step of at least 0. "
                "Costs.measure(target, draft) makes them."
            )
        object.__setattr__(self, "widths", widths)
        object.__setattr__(self, "draft_step", float(self.draft_step))

    @classmethod
    def measure(
        cls, target: Model, draft: Model | None = None, *, batch_size: int = 1, repeats: int = 3
    ) -> "Costs":
        """Times real passes, up to the width at which one costs three plain steps."""
        check_integer("batch_size", batch_size, 1)
        check_integer("repeats", repeats, 1)
        widest = device_facts().widest_pass
        # Each width is a compilation, so a device with a wider range takes larger steps.
        timed = _WIDTHS if widest == _WIDTHS[-1] else [2**i for i in range(widest.bit_length())]
        plans = [(target, timed)] + ([] if draft is None else [(draft, (1,))])
        verifying, *steps = timings.recall(pass_seconds, plans, batch_size, repeats, limit=3)
        # XLA picks its matrix kernel by the width, so its times do not follow a roofline.
        widths = rising_curve(verifying, widest)
        if target.skips_dead_tokens:
            seconds = {batch_size * width: time for width, time in verifying.items()}
            reads = functools.partial(bytes_read, target)  # More tokens choose more experts.
            tokens = batch_size * np.arange(1, widest + 1)
            widths = roofline_curve(fit_roofline(seconds, reads), tokens, reads)
        step = steps[0][1] if steps else 0.0
        return cls(widths / widths[0], step / widths[0], batch_size)

    def of_pass(self, guesses: Int[Array, "..."], batch: int | Array) -> Float[Array, "..."]:
        """The cost of verifying that many draft tokens in each of `batch` rows."""
        widths, scale = jnp.asarray(self.widths), batch / (self.batch_size or batch)

        def at(tokens: Array | float) -> Array:
            index = jnp.minimum(jnp.ceil(tokens).astype(jnp.int32), len(widths)) - 1
            return widths[index] * jnp.maximum(tokens / len(widths), 1)

        # The root adds one token to the pass. The result is relative to a plain step at this batch.
        return at((guesses + 1) * scale) * widths[0] / at(scale)


@pytree
class Throughput:
    """A row's recent tokens per unit of cost, which is the price of time spent on drafting."""

    tokens: Float[Array, " B"]
    cost: Float[Array, " B"]

    @classmethod
    def start(cls, batch: int) -> "Throughput":
        return cls(jnp.full(batch, 4.0, jnp.float32), jnp.full(batch, 2.0, jnp.float32))

    @property
    def rate(self) -> Float[Array, " B"]:
        return jnp.maximum(self.tokens / self.cost, 1)

    def after(self, tokens: Array, cost: Array) -> "Throughput":
        return Throughput(_DECAY * self.tokens + tokens, _DECAY * self.cost + cost)
