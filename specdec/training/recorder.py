"""Greedy answers, with the hidden states that the model had as it wrote them."""

import contextlib
from collections.abc import Generator, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specdec.contracts import Context, Model, Review, State
from specdec.decoding.rounds import Plain
from specdec.ops.rows import write_rows
from specdec.pytrees import pytree, static
from specdec.runtime import inline


def answers_with_states(
    model: Model, prompts: Sequence[list[int]], layers: tuple[int, ...], limit: int, batch_size: int
) -> Generator[tuple[list[int], np.ndarray], None, None]:
    """Each prompt's answer of up to `limit` tokens, and the states of all tokens but the last.

    They are `[tokens, layers, width]`, in bfloat16, since some overflow float16.
    """
    longest = max(map(len, prompts)) + limit
    recorder = _TextRecorder(layers, longest + -longest % 128)  # Few sizes, so few compilations.
    schedule = inline.schedule(
        model, [*prompts], drafter=recorder, max_new_tokens=limit, batch_size=batch_size
    )
    results = inline.in_order(*schedule)
    with contextlib.closing(results):
        for result in results:
            if isinstance(result, BaseException):
                raise result
            read = len(result.prompt_tokens) + len(result.tokens) - 1
            yield result.tokens, np.array(result.stats.drafter["states"][:read]).view(jnp.bfloat16)


@pytree
class Recorder(Plain):
    """Drafts nothing, and keeps the states after `layers` for up to `size` tokens."""

    layers: tuple[int, ...] = static()
    size: int = static()

    @property
    def taps(self) -> tuple[int, ...]:
        return self.layers


@pytree
class _TextRecorder(Recorder):
    """Its state is the hidden states of the text so far."""

    def init(self, context: Context) -> State:
        assert context.hidden is not None
        length = context.history.length
        return _bits(context.hidden.window(self.layers, 0 * length, length - 1, self.size))

    def observe(self, state: State, context: Context, review: Review) -> State:
        root = review.distributions.history.length - 1
        return write_rows(state, root, _bits(review.taps), jnp.minimum(context.room, 1))

    def report(self, state: State) -> dict[str, Array]:
        return {"states": state}


def _bits(taps: Sequence[Array]) -> Array:
    """The CPU would convert a whole bfloat16 array for each write to it."""
    return jnp.stack(taps, 2).astype(jnp.bfloat16).view(jnp.uint16)
