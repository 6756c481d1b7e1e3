"""Benchmarks this machine's devices on random weights of a real shape. It downloads nothing.

    python experiments/accelerator.py --target=llama-3-8b --draft=llama-3-1b --mesh=model=4

It times the target's forward pass by width against the limit that memory bandwidth sets, and the
compiled loop against the same round driven from Python. A random draft's tokens are not accepted,
so it reports no speed-up. Unlike check_device.py, it takes a mesh or the CPU kernels.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from common import slices
from common.experiment import Experiment
from common.launcher import launch
from device_checks.timing import passes
from jax import lax

from specdec import clock, drafters, ops
from specdec.models import Transformer, random_transformer
from specdec.models.placement import device_bytes
from specdec.models.shapes import SHAPES
from specdec.prompting import inputs
from specdec.runtime import jobs
from specdec.runtime.request import DEFAULT_TOKENS

TARGET = flags.DEFINE_enum("target", "llama-3-8b", list(SHAPES), "The target's shape.")
DRAFT = flags.DEFINE_enum("draft", "llama-3-1b", list(SHAPES), "The draft's shape.")
LAYERS = flags.DEFINE_integer("layers", None, "Cuts both models to this many.", lower_bound=1)
DTYPE = flags.DEFINE_enum("dtype", None, ["float32", "bfloat16"], "By default, the device's.")
QUANTIZE = flags.DEFINE_enum("draft_quantize", None, ["int8", "int4"], "The draft's weights.")
MESH = flags.DEFINE_string("mesh", None, "Such as model=4. By default, one device.")
WIDTHS = flags.DEFINE_list("widths", "1,2,4,8,16,32,64,128", "Tokens in a forward pass.")
CONTEXT = flags.DEFINE_integer("context", 256, "Tokens already in the KV cache.", 1, 4096)
LENGTH = flags.DEFINE_integer("length", 4, "Draft tokens per round.", 1, 16)
ROUNDS = flags.DEFINE_integer("rounds", 32, "Passes or rounds in each timing.", 1, 128)
REPEATS = flags.DEFINE_integer("repeats", 3, "Timings for each median.", lower_bound=1)
BANDWIDTH = flags.DEFINE_float("bandwidth", None, "A device's GB/s. By default, measured.", 0.1)

_SIDE = 16_384  # Its square in float32 is 1 GB, far more than any processor caches.
_QUICK_SIDE = 1024
_QUICK = {
    "target": "smollm2-135m",
    "draft": "smollm2-135m",
    "layers": 1,
    "widths": "1,4",
    "context": 16,
    "rounds": 3,
    "repeats": 1,
}


def median_seconds(trials: Sequence[Callable[[], Any]]) -> list[float]:
    """For one pass of each."""

    def seconds(run: Callable[[], Any]) -> float:
        return clock.timed(run)[1] / ROUNDS.value

    readers = dict(enumerate(functools.partial(seconds, trial) for trial in trials))
    return list(clock.medians(readers, REPEATS.value).values())


@functools.partial(jax.jit, static_argnames="side")
def products(matrix: Any, side: int) -> jax.Array:
    """Products of one row, which do little but read their matrix."""

    def product(_: int, row: jax.Array) -> jax.Array:
        return ops.linear(row, matrix) if isinstance(matrix, ops.Packed) else row @ matrix

    return lax.fori_loop(0, ROUNDS.value, product, jnp.ones((1, 1, side)))


def time_passes(target: Transformer, side: int) -> None:
    widths = [int(width) for width in WIDTHS.value]
    capacity = inputs.bucket(target, CONTEXT.value + DEFAULT_TOKENS)
    run = functools.partial(passes, cached=CONTEXT.value, capacity=capacity, count=ROUNDS.value)
    trials = [functools.partial(run, target, width=width) for width in widths]
    if not BANDWIDTH.value:
        values = np.full((side, side), 1 / side, np.float32)
        matrix = jax.device_put(ops.make_weight(values, "float32", native=target.native))
        trials.append(functools.partial(products, matrix, side=side))
    timings = median_seconds(trials)
    bandwidth = BANDWIDTH.value * 1e9 if BANDWIDTH.value else 4 * side**2 / timings.pop()
    tied = target.config.tied_head
    size = device_bytes({k: v for k, v in target.params.items() if k != "embedding" or tied})
    limit = size / bandwidth
    source = "given" if BANDWIDTH.value else "measured"
    print(
        f"A device reads {size / 1e9:.2f} GB of weights per pass: {1e3 * limit:.2f} ms at the "
        f"{source} {bandwidth / 1e9:.0f} GB/s"
    )
    for width, seconds in zip(widths, timings, strict=True):
        print(f"{width:4} tokens {1e3 * seconds:9.2f} ms {seconds / limit:6.2f} x that limit")


def time_rounds(target: Transformer, draft: Transformer) -> None:
    drafter = drafters.DraftModel(draft, length=LENGTH.value)
    prompt, budget = list(range(CONTEXT.value)), (ROUNDS.value + 1) * (LENGTH.value + 1)

    def seconds(step: int) -> float:
        (job,) = jobs.plan(target, [prompt], drafter=drafter, max_new_tokens=budget)
        job.start()
        return slices.round_seconds(job, ROUNDS.value, step)

    trials = dict(enumerate(functools.partial(seconds, step) for step in (ROUNDS.value, 1)))
    inside, outside = clock.medians(trials, REPEATS.value).values()
    print(f"One compiled loop:  {1e3 * inside:9.2f} ms per round")
    print(f"Driven from Python: {1e3 * outside:9.2f} ms per round, {outside / inside:.2f} x")


def shaped(name: str, seed: int, **settings: Any) -> Transformer:
    config = dataclasses.replace(SHAPES[name], layers=LAYERS.value or SHAPES[name].layers)
    return random_transformer(config, seed, dtype=DTYPE.value, mesh=MESH.value, **settings)


def main(experiment: Experiment) -> None:
    if not all(width.isdecimal() and int(width) > 0 for width in WIDTHS.value):
        raise app.UsageError("--widths takes whole numbers above 0.")
    target = shaped(TARGET.value, 0)
    print(
        f"{TARGET.value} in {target.config.layers} layers on {jax.devices()[0].device_kind}, "
        f"mesh {MESH.value}, {'native kernels' if target.native else 'XLA'}, "
        f"JAX {jax.__version__}"
    )
    time_passes(target, _QUICK_SIDE if experiment.quick else _SIDE)
    replicate = MESH.value is not None
    time_rounds(target, shaped(DRAFT.value, 1, quantize=QUANTIZE.value, replicate=replicate))


if __name__ == "__main__":
    launch(main, quick=_QUICK)
