"""Timing single passes of a model, by the number of tokens in them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from specdec import clock
from specdec.contracts import Cache, Model, Nodes
from specdec.decoding.hosts import from_first_host
from specdec.decoding.prefill import chunk_size

_ROOFLINE_POWER = 4
"""How sharply a pass turns from the limit of memory to that of arithmetic."""
_NOVELTIES = np.linspace(1, 0, 11)
_CACHED_TOKENS = 64
_CAPACITY = 512
"""The room that `generate` makes for a short prompt and its default of new tokens."""
_READING_SECONDS, _MOST_PASSES = 0.03, 16

Reads = Callable[[Any], np.ndarray]
"""How much a pass reads, in any unit, by the number of its tokens."""


def timed_capacity(model: Model, least: int) -> int:
    """The capacity to time with. On XLA it decides which attention runs, and what that reads."""
    return least if model.skips_dead_tokens else max(least, min(_CAPACITY, model.max_context))


class PassTimer:
    """Gives the seconds of one pass as it costs inside the loop, without a call from Python."""

    def __init__(self, model: Model, batch: int, widest: int) -> None:
        self._model, self._batch, self._widest = model, batch, widest
        capacity = timed_capacity(model, _CACHED_TOKENS)
        self._cache = _filled_cache(model, batch, capacity, max(widest, chunk_size(capacity)))
        self._passes: dict[int, int] = {}
        self._rng = np.random.default_rng(0)

    def __call__(self, width: int) -> float:
        slots = width
        if self._model.skips_dead_tokens:
            # Dead slots are free, so one compilation serves many widths.
            slots = min(self._widest, max(width, self._widest // self._batch))
        if slots not in self._passes:
            self._run(slots, width, 0)
            seconds = self._run(slots, width, 1)
            self._passes[slots] = min(int(np.ceil(_READING_SECONDS / seconds)), _MOST_PASSES)
            if self._passes[slots] == 1:
                return seconds
        return self._run(slots, width, self._passes[slots]) / self._passes[slots]

    def _run(self, slots: int, live: int, passes: int) -> float:
        # Neighbouring ids may be reserved ones, which are alike and would choose the same experts.
        tokens = self._rng.integers(0, self._model.vocab_size, (self._batch, slots), np.int32)
        (_, self._cache), seconds = clock.timed(
            _passes, self._model, self._cache, tokens, live, passes
        )
        # What is run next depends on this reading, and all hosts must run the same.
        return float(from_first_host(self._model, np.array(seconds)))


def pass_seconds(
    plans: Sequence[tuple[Model, Sequence[int]]], batch: int, repeats: int, limit: float = np.inf
) -> list[dict[int, float]]:
    """For each model and its rising widths, the typical seconds of a pass at each.

    Widths after one that costs `limit` times the first are left out. The median is taken, since a
    minimum would catch a moment of free memory bandwidth, which speeds up only narrow passes.
    """
    timers = [PassTimer(model, batch, widths[-1]) for model, widths in plans]
    readings: list[dict[int, list[float]]] = [{} for _ in plans]
    # Whole sweeps, so that a slow spell does not spoil every reading of one width.
    for _ in range(repeats):
        for timer, (_, widths), found in zip(timers, plans, readings, strict=True):
            for width in widths:
                found.setdefault(width, []).append(timer(width))
                if min(found[width]) > limit * np.median(found[widths[0]]):
                    break
    return [{width: float(np.median(each)) for width, each in found.items()} for found in readings]


def rising_curve(seconds: dict[int, float], widest: int) -> np.ndarray:
    """The seconds at every width from 1 on. Beyond the readings they grow in proportion."""
    # A narrower pass cannot really be slower, so the faster reading is the better one.
    rising = np.minimum.accumulate(list(seconds.values())[::-1])[::-1]
    every = np.arange(1, widest + 1)
    return np.interp(every, list(seconds), rising) * np.maximum(every / max(seconds), 1)


def fit_roofline(seconds: dict[int, float], reads: Reads = np.ones_like) -> np.ndarray:
    """The seconds that memory allows one token's pass, and those that arithmetic allows each token.

    With only these to find, one disturbed reading moves them little. A third number says how far a
    token counts as a new one for `reads`, since a real router favours some experts.
    """
    tokens = np.array(list(seconds))
    slopes = np.geomspace(1 / 64, 4, 256) / tokens.min()
    curves = [
        roofline_curve([1, slopes[:, None], novelty], tokens, reads) for novelty in _NOVELTIES
    ]
    levels = np.log(list(seconds.values()) / np.array(curves))
    novelty, slope = np.unravel_index(levels.var(2).argmin(), levels.shape[:2])
    memory = np.exp(levels[novelty, slope].mean())
    return np.array([memory, memory * slopes[slope], _NOVELTIES[novelty]])


def roofline_curve(roofline: Any, tokens: Any, reads: Reads = np.ones_like) -> Any:
    """The seconds of passes over that many tokens."""
    tokens = np.asarray(tokens)
    memory = roofline[0] * reads(1 + roofline[2] * (tokens - 1)) / reads(1)
    arithmetic = roofline[1] * tokens
    return (memory**_ROOFLINE_POWER + arithmetic**_ROOFLINE_POWER) ** (1 / _ROOFLINE_POWER)


@functools.partial(jax.jit, static_argnames=("batch", "capacity", "slots"))
def _filled_cache(model: Model, batch: int, capacity: int, slots: int) -> Cache:
    cache = model.init_cache(batch, capacity, slots)
    return model.commit(cache, jnp.full(batch, _CACHED_TOKENS))


@functools.partial(jax.jit, donate_argnames="cache")
def _passes(
    model: Model, cache: Cache, tokens: Array, live: int, passes: int
) -> tuple[Array, Cache]:
    rows = jnp.zeros(tokens.shape[0], jnp.int32)

    def one(_: Array, carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
        tokens, cache = carry
        scores, cache = model.extend(cache, Nodes.chain(tokens, rows + _CACHED_TOKENS, rows + live))
        # Each pass feeds the next, so that XLA can drop none. With other tokens, the next one does
        # not find its experts in the processor's cache.
        return (tokens + (scores.logits.max() > -jnp.inf)) % model.vocab_size, cache

    return lax.fori_loop(0, passes, one, (tokens, cache))
