"""The program of a slice, with readings of the host's clock between the phases of its round."""

import dataclasses
import time
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specdec.decoding import slices
from specdec.decoding.loop import Decoder
from specdec.decoding.state import LoopState
from specdec.ops import host
from specdec.pytrees import pytree

_readings: list[float] = []


class Phases(NamedTuple):
    """The seconds of one round. `rest` commits the tokens, and lets the drafter learn of them."""

    draft: float
    verify: float
    rest: float


def advance(common: Any, *others: Any) -> slices.Step:
    """Stands in for `slices.advance`, on one device."""
    decoder, *bounds = common
    clocked = _Clocked(decoder.target, decoder.drafter, decoder.verifier)
    return slices.advance((clocked, *bounds), *others)


def take() -> Phases | None:
    """The phases since the last call, if exactly one round has run."""
    seconds = np.diff(_readings).tolist()
    _readings.clear()
    return Phases(*seconds) if len(seconds) == len(Phases._fields) else None


@host.function
def _read_clock(result: np.ndarray, values: np.ndarray) -> None:
    _readings.append(time.perf_counter())
    result[:] = values


@pytree
class _Clocked(Decoder):
    def mark(self, *arrays: Array) -> tuple[Array, ...]:
        """XLA orders work only by its data, so the arrays pass through the host."""
        flat = jnp.concatenate([x.ravel().astype(jnp.int32) for x in arrays])
        parts = jnp.split(_read_clock(flat.size, flat), np.cumsum([x.size for x in arrays[:-1]]))
        return tuple(y.reshape(x.shape).astype(x.dtype) for x, y in zip(arrays, parts, strict=True))

    def advance(self, state: LoopState, rounds: int | Array, *bounds: Any) -> LoopState:  # type: ignore[override]
        after = Decoder.advance(self, state, *self.mark(jnp.asarray(rounds)), *bounds)
        return dataclasses.replace(after, rounds=self.mark(after.rounds)[0])
