"""Compiling several programs at once, and timing `generate` calls, passes and the memory."""

import contextlib
import dataclasses
import functools
import math
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import specdec
from device_checks.report import Report
from specdec import clock
from specdec.decoding.prefill import chunk_size
from specdec.ops.platforms import tuned

_MOST_THREADS = 8  # Each may hold a KV cache and the autotuner's buffers.


class Sizes(NamedTuple):
    room: int
    """The capacity of a timed call. The prompt takes all of it that the new tokens leave."""
    new_tokens: int
    repeats: int


def sizes_of(report: Report) -> Sizes:
    return Sizes(256, 24, 1) if report.facts["quick"] else Sizes(2048, 192, 3)


def as_on_an_accelerator(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """`tuned`. In a quick run on a CPU, it also takes the GPU's code and interprets its kernels."""
    pretended = {"forms": "gpu", "kernels": "triton"} if jax.default_backend() == "cpu" else {}
    return tuned(**pretended | changes)


def first_calls(
    report: Report, calls: Mapping[str, Callable[[], Any]]
) -> Iterator[tuple[str, Any]]:
    """Makes the calls, which compile, in waves of threads, and yields each one's name and result.

    Nothing runs while the caller has control, so it can time. A call that fails becomes a row.
    """
    names, threads = list(calls), min(max(1, (os.cpu_count() or 1) // 2), _MOST_THREADS)
    for first in range(0, len(names), threads):
        with ThreadPoolExecutor(threads) as pool:
            wave = {name: pool.submit(calls[name]) for name in names[first : first + threads]}
        for name, future in wave.items():
            if error := future.exception():
                report.fail(name, error)
            else:
                yield name, future.result()


def median_seconds(call: Callable[[], Any], repeats: int) -> float:
    return statistics.median(clock.timed(call)[1] for _ in range(repeats))


def decoding_seconds(call: Callable[[int], Any], sizes: Sizes) -> tuple[float, float]:
    """The seconds of `call(1)`, and what the other new tokens add to that."""
    trials = {count: lambda n=count: clock.timed(call, n)[1] for count in (1, sizes.new_tokens)}
    first, whole = clock.medians(trials, sizes.repeats, warm_up=False).values()
    return first, whole - first if whole > first else math.nan


class Timing(NamedTuple):
    first_token: float
    token: float
    round: float
    result: specdec.Result


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of `generate` on one random prompt, under a setting that may change its programs."""

    target: specdec.Model
    sizes: Sizes
    drafter: specdec.Drafter | None = None
    sampling: specdec.Sampling | None = None
    setting: Callable[[], contextlib.AbstractContextManager] = as_on_an_accelerator

    def __call__(self, new_tokens: int = 1) -> specdec.Result:
        length = self.sizes.room - self.sizes.new_tokens
        prompt = np.random.default_rng(0).integers(self.target.vocab_size, size=length).tolist()
        options = {"drafter": self.drafter, "sampling": self.sampling, "eos_ids": (), "seed": 0}
        with self.setting():
            return specdec.generate(self.target, prompt, max_new_tokens=new_tokens, **options)

    def timed(self) -> Timing:
        """A token's time and a round's leave out prefill and the first round."""
        result = self(self.sizes.new_tokens)
        first, rest = decoding_seconds(self, self.sizes)
        tokens, rounds = len(result.tokens) - 1, max(result.stats.rounds - 1, 1)
        return Timing(first, rest / tokens, rest / rounds, result)


def timings(report: Report, calls: Mapping[str, Call]) -> Iterator[tuple[str, Timing]]:
    for name, _ in first_calls(report, calls):
        try:
            found = calls[name].timed()
        except Exception as error:  # The other calls may still work.
            report.fail(name, error)
        else:
            yield name, found


def compare(report: Report, *groups: Mapping[str, Call]) -> None:
    """Each call is set against the first of its group."""
    calls = {name: call for group in groups for name, call in group.items()}
    bases = {name: next(iter(group)) for group in groups for name in group}
    seconds: dict[str, float] = {}
    for name, found in timings(report, calls):
        seconds[name], base = found.round, bases[name]
        ratio = found.round / seconds.get(base, math.nan)
        notes = f"{calls[name].target.config.layers} layers; "
        notes += "" if name == base else f"{ratio:.2f} x the time of `{base}`; "
        notes += f"first token after {1e3 * found.first_token:.1f} ms"
        report.add(name, f"{1e3 * found.round:.3f} ms a round", notes)


@functools.partial(jax.jit, static_argnames=("width", "capacity", "count"))
def passes(model: specdec.Model, width: int, cached: int, capacity: int, count: int) -> jax.Array:
    """`count` forward passes, on a dense KV cache of this capacity."""
    length, live = jnp.full(1, cached, jnp.int32), jnp.array([width])

    def one_pass(_: int, carry: Any) -> Any:
        # Each reads the tokens that the one before it predicted, so that none can be skipped.
        scores, cache = model.extend(carry[1], specdec.Nodes.chain(carry[0], length, live))
        return scores.logits.argmax(-1), cache

    cache = model.commit(model.init_cache(1, capacity, max(width, chunk_size(capacity))), length)
    return lax.fori_loop(0, count, one_pass, (jnp.arange(width)[None], cache))[0]


def bandwidth(nbytes: int, repeats: int) -> float:
    """Bytes a second: the better of reading an array, and of reading it and writing it back."""
    array, launches = jnp.ones((nbytes // 4096, 1024), jnp.float32), 16
    total, add = jax.jit(lambda x: x.sum(1)), jax.jit(lambda x: x + 1, donate_argnums=0)

    def read() -> Any:
        return [total(array) for _ in range(launches)]

    def update() -> Any:
        nonlocal array
        for _ in range(launches):
            array = add(array)
        return array

    jax.block_until_ready(read())
    jax.block_until_ready(update())
    seconds = min(median_seconds(read, repeats), median_seconds(update, repeats) / 2)
    return launches * nbytes / seconds
