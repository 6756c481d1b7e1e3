"""Times the kernels on random weights in the shapes of SmolLM2.

    python experiments/kernel_speed.py --model=1.7B --formats=bfloat16,int8 --rows=1,6,16,128
    python experiments/kernel_speed.py --model=1.7B --formats= --entries=4000 --rows=1,6
    python experiments/kernel_speed.py --formats= --experts=8/8,8/32,8/128,16/64 --rows=1,2,4,8

A forward pass runs inside a loop, as in decoding. SPECDEC_KERNELS picks the instruction set.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from common.experiment import Experiment
from common.launcher import launch
from jax import lax

from specdec import clock, ops
from specdec.drafters.adaptive.pass_times import pass_seconds
from specdec.models import TransformerConfig, random_transformer
from specdec.models.shapes import SHAPES, mixture
from specdec.models.traffic import bytes_read
from specdec.ops.memory import allocate

MODELS = {
    "135M": SHAPES["smollm2-135m"],
    "1.7B": SHAPES["smollm2-1.7b"],
    "tiny": TransformerConfig(4096, 128, 1, 2, 1, 64, 256),
}
_QUICK = {"model": "tiny", "rows": "1,4", "entries": "64", "repeats": 1}

MODEL = flags.DEFINE_enum("model", "1.7B", list(MODELS), "Whose shapes to use.")
FORMATS = flags.DEFINE_list("formats", "bfloat16,int8,int4", "Weight formats for linear.")
ROWS = flags.DEFINE_list("rows", "1,4,6,8,16,128", "Live tokens in a forward pass.")
ENTRIES = flags.DEFINE_list("entries", "", "KV cache lengths at which to time attention.")
EXPERTS = flags.DEFINE_list("experts", "", "Mixtures to time, as in 8/128 for 8 experts of 128.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Timings for each median.", lower_bound=1)

# Runs a number of passes with a number of live tokens.
Passes = Callable[[int, int], Any]


def report(name: str, run: Passes, size: int, products: int) -> None:
    """Prints the time of a pass that reads `size` bytes and does `products` for each token."""

    def seconds(passes: int, rows: int) -> float:
        return clock.timed(run, passes, rows)[1] / passes

    counts = [int(rows) for rows in ROWS.value]
    seconds(1, 1)
    passes = {rows: max(1, int(0.1 / seconds(1, rows))) for rows in counts}
    trials = {rows: functools.partial(seconds, passes[rows], rows) for rows in counts}
    medians = clock.medians(trials, REPEATS.value, warm_up=False)
    for rows, median in medians.items():
        print(
            f"{name:>22} {rows:4} rows {median * 1e3:8.2f} ms {median / medians[counts[0]]:6.2f}x "
            f"{size / median / 1e9:6.1f} GB/s {2 * products * rows / median / 1e9:6.0f} GFLOP/s"
        )


def tokens_for(rows: int) -> int:
    """Short passes share a program, and long ones do not burden them with dead tokens."""
    return 16 if rows <= 16 else rows


def time_linear(shapes: TransformerConfig, format: str, native: bool) -> None:
    """Times all the products of a forward pass, the head included."""
    width, hidden = shapes.width, shapes.mlp_width
    qkv_width = (shapes.heads + 2 * shapes.kv_heads) * shapes.head_dim
    sizes = [(qkv_width, width), (width, width), (2 * hidden, width), (width, hidden)]
    sizes = [*sizes * shapes.layers, (shapes.vocab_size, width)]
    noise = np.random.default_rng(0).standard_normal(1 << 20, np.float32) / 50
    source = np.resize(noise.astype(jnp.bfloat16), shapes.vocab_size * width)
    watch = clock.Stopwatch()
    matrices = [source[: n * k].reshape(n, k) for n, k in sizes]
    weights = jax.device_put([ops.make_weight(m, format, native=native) for m in matrices])
    print(f"Converted to {format} in {watch.seconds:.1f} s")
    norm = ops.Norm(jnp.ones(width))

    @jax.jit
    def run(weights: list[ops.Weight], start: jax.Array, passes: int, count: jax.Array) -> Any:
        def forward(_: int, x: jax.Array) -> jax.Array:
            for first in range(0, len(weights) - 1, 4):
                qkv, out, up, down = weights[first : first + 4]
                mixed = ops.linear(x, qkv, count=count, norm=norm)[..., :width]
                x = ops.linear(mixed, out, count=count, residual=x)
                inner = ops.linear(x, up, count=count, norm=norm, activation="silu", gated=True)
                x = ops.linear(inner, down, count=count, residual=x)
            return ops.linear(x, weights[-1], count=count, norm=norm)[..., :width]

        return lax.fori_loop(0, passes, forward, start)

    def passes(number: int, rows: int) -> Any:
        start = np.resize(noise, (1, tokens_for(rows), width))
        return run(weights, start, number, np.array([rows], np.int32))

    size = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
    report(f"linear, {format}", passes, size, sum(n * k for n, k in sizes))


def time_attention(shapes: TransformerConfig, entries: int, native: bool) -> None:
    """Times all the layers' attention, for a chain of tokens after `entries` committed ones."""
    slots, group = tokens_for(max(map(int, ROWS.value))), shapes.heads // shapes.kv_heads
    shape = (1, shapes.kv_heads, entries + slots, shapes.head_dim)
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)

    def cache() -> jax.Array:
        array = allocate(shape, np.float32)
        array[:] = noise
        return jax.device_put(array)

    kvs = [ops.KV(cache(), cache()) for _ in range(shapes.layers)]

    def forward(kvs: list[ops.KV], qkv: jax.Array, passes: int, count: jax.Array) -> Any:
        chain = jnp.arange(qkv.shape[1])[None]
        layout = ops.Layout(jnp.array([entries]), jnp.array([0]), count, chain - 1, entries + chain)

        def layers(_: int, carry: Any) -> Any:
            qkv, kvs = carry
            for i, kv in enumerate(kvs):
                out, kvs[i] = ops.attention(qkv, kv, layout, native=native, scale=0.125)
                qkv = qkv.at[0, 0, 0, 0, 0].set(out[0, 0, 0])  # Makes the layers run in order.
            return qkv, kvs

        return lax.fori_loop(0, passes, layers, (qkv, kvs))[1]

    run = jax.jit(forward, donate_argnums=0)

    def passes(number: int, rows: int) -> Any:
        qkv = np.resize(noise, (1, tokens_for(rows), shapes.kv_heads, group + 2, shapes.head_dim))
        kvs[:] = run(kvs, qkv, number, np.array([rows], np.int32))
        return kvs

    floats = 2 * shapes.layers * shapes.kv_heads * entries * shapes.head_dim
    report(f"attention, {entries} long", passes, 4 * floats, floats * group)


def time_mixtures(shapes: TransformerConfig, mixtures: list[str]) -> None:
    """Times whole passes of two-layer bfloat16 models in turn. Eight experts equal the MLP."""
    dense = TransformerConfig(4096, shapes.width, 2, shapes.heads, shapes.kv_heads, shapes.head_dim)
    models = []
    for name in mixtures:
        per_token, count = map(int, name.split("/"))
        config = mixture(dense, shapes.mlp_width // 8, count, per_token)
        models.append(random_transformer(config, dtype="bfloat16"))
    counts = sorted(map(int, ROWS.value))
    timings = pass_seconds([(model, counts) for model in models], 1, REPEATS.value)
    for name, model, seconds in zip(mixtures, models, timings, strict=True):
        for rows, median in seconds.items():
            size = bytes_read(model, rows)
            print(
                f"{'experts, ' + name:>22} {rows:4} rows {median * 1e3:8.2f} ms "
                f"{median / seconds[counts[0]]:6.2f}x {size / median / 1e9:6.1f} GB/s "
                f"{size / 1e6:6.0f} of {model.nbytes / 1e6:.0f} MB"
            )


def main(_: Experiment) -> None:
    shapes, native = MODELS[MODEL.value], ops.native_available()
    print(f"The {MODEL.value} shapes on {ops.instruction_set()}, JAX {jax.__version__}")
    for format in FORMATS.value:
        time_linear(shapes, format, native)
    for entries in ENTRIES.value:
        time_attention(shapes, int(entries), native)
    time_mixtures(shapes, EXPERTS.value)


if __name__ == "__main__":
    launch(main, quick=_QUICK)
