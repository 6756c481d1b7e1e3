"""Times a hybrid of delta-rule and attention layers, on random weights in Qwen3.5-0.8B's shape.

    python experiments/hybrid_speed.py

It compares plain decoding on the CPU with the limit that memory bandwidth sets and with
transformers, and a wide forward pass with a narrow one. All timings take turns.
"""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from common.experiment import Experiment
from common.launcher import launch
from jax import lax

from specdec import Nodes, SpecdecError, clock, ops
from specdec.models import Transformer, TransformerConfig, random_transformer
from specdec.models.shapes import QWEN3_5_0_8B
from specdec.runtime import jobs

WIDTHS = flags.DEFINE_list("widths", "1,4", "Tokens in a forward pass.")
PEER_DTYPES = flags.DEFINE_list("transformers", "bfloat16,float32", "Its weight types to time.")
CONTEXT = flags.DEFINE_integer("context", 128, "Tokens in the prompt.", lower_bound=2)
STEPS = flags.DEFINE_integer("steps", 8, "Forward passes in each timing.", lower_bound=1)
PEER_STEPS = flags.DEFINE_integer("peer_steps", 2, "The same for transformers.", lower_bound=1)
REPEATS = flags.DEFINE_integer("repeats", 7, "Timings for each median.", lower_bound=1)

_SIDE = 16_384  # Its square in float32 is 1 GB, far more than any processor caches.
_QUICK = {"transformers": "float32", "context": 8, "steps": 2, "repeats": 1}

_REST_SECONDS = 0.2  # PyTorch's threads keep spinning for a while after their work.

Trial = Callable[[], int]
"""Runs more forward passes, or reads a matrix again, and returns how many times it did."""


def median_seconds(trials: dict[str, Trial]) -> dict[str, float]:
    """For one step of each."""

    def seconds(trial: Trial) -> float:
        time.sleep(_REST_SECONDS)
        steps, spent = clock.timed(trial)
        return spent / steps

    readings = {name: functools.partial(seconds, trial) for name, trial in trials.items()}
    return clock.medians(readings, REPEATS.value)


def readers(side: int, native: bool) -> dict[str, Trial]:
    """Two ways to read a float32 matrix. PyTorch's shares no code with what it is to judge."""
    import torch

    values = np.full((side, side), 1 / side, np.float32)
    matrix = jax.device_put(ops.make_weight(values, "float32", native=native))

    @jax.jit
    def products(matrix: ops.Weight) -> jax.Array:
        row = jnp.ones((1, 1, side))
        return lax.fori_loop(0, STEPS.value, lambda _, row: ops.linear(row, matrix), row)

    def multiply() -> int:
        products(matrix).block_until_ready()
        return STEPS.value

    def add_up() -> int:
        for _ in range(STEPS.value):
            torch.from_numpy(values).sum()
        return STEPS.value

    return {"A one-row product": multiply, "torch.sum": add_up}


def decoding(model: Transformer) -> Trial:
    prompt, steps = list(range(CONTEXT.value)), STEPS.value * (1 + REPEATS.value)
    job = next(jobs.plan(model, [prompt], max_new_tokens=steps + 1))
    job.start()

    def advance() -> int:
        job.advance(STEPS.value)
        if job.finished:
            raise SpecdecError("The decode ended early, so the timing is void.")
        return STEPS.value

    return advance


def passes(model: Transformer, width: int) -> Trial:
    """Each pass is committed whole, which is the most that a recurrent layer has to replay."""
    count = np.array([width])

    def one_pass(model: Transformer, _: int, carry: Any) -> Any:
        tokens, cache = carry
        scores, cache = model.extend(cache, Nodes.chain(tokens, cache.length, count))
        # The next pass depends on these logits, so XLA cannot drop them.
        return tokens + (scores.logits.max() > -jnp.inf), model.commit(cache, count)

    @functools.partial(jax.jit, donate_argnames="cache")
    def run(model: Transformer, cache: Any) -> Any:
        cache = dataclasses.replace(cache, length=jnp.array([CONTEXT.value]))
        carry = jnp.arange(width)[None], cache
        return lax.fori_loop(0, STEPS.value, functools.partial(one_pass, model), carry)

    cache = model.init_cache(1, CONTEXT.value + STEPS.value * width, width)

    def advance() -> int:
        nonlocal cache
        _, cache = jax.block_until_ready(run(model, cache))
        return STEPS.value

    return advance


def peer_decoding(config: TransformerConfig, dtype: str) -> Trial:
    """Greedy decoding with transformers, in a bare loop that spares it the work of `generate`."""
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore", FutureWarning)
    mixer: Any = config.layer(0).mixer
    settings = transformers.Qwen3_5TextConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.width,
        intermediate_size=config.mlp_width,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_dim,
        linear_num_key_heads=mixer.key_heads,
        linear_num_value_heads=mixer.value_heads,
        tie_word_embeddings=True,
    )
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype).eval()
    model.tie_weights()
    for weight in model.parameters():
        weight.data.copy_(torch.randn(weight.shape[-1]) / 50)  # Equal rows are quick to make.
    with torch.inference_mode():
        last = model(torch.arange(CONTEXT.value)[None], use_cache=True, logits_to_keep=1)

    @torch.inference_mode()
    def advance() -> int:
        nonlocal last
        for _ in range(PEER_STEPS.value):
            last = model(last.logits.argmax(-1), past_key_values=last.past_key_values)
        return PEER_STEPS.value

    return advance


def main(experiment: Experiment) -> None:
    config, side = QWEN3_5_0_8B, _SIDE
    if experiment.quick:
        config, side = dataclasses.replace(config, layers=4, width=64, vocab_size=256), 256
    model = random_transformer(config, dtype="bfloat16")
    reading = readers(side, model.native)
    wide = {f"A pass of {width}": passes(model, int(width)) for width in WIDTHS.value}
    peers = {f"transformers, {dtype}": peer_decoding(config, dtype) for dtype in PEER_DTYPES.value}
    seconds = median_seconds({"Plain decoding": decoding(model), **reading, **wide, **peers})

    def show(name: str, remark: str) -> None:
        print(f"{name:24} {1e3 * seconds[name]:8.2f} ms  {remark}")

    print(
        f"{model.nbytes / 1e9:.2f} GB of weights on {ops.instruction_set()}, JAX {jax.__version__}"
    )
    for name in reading:
        show(name, f"{4 * side**2 / seconds[name] / 1e9:.1f} GB/s")
    limit = model.nbytes / (4 * side**2) * min(seconds[name] for name in reading)
    plain = seconds["Plain decoding"]
    show("Plain decoding", f"{limit / plain:.0%} of the limit, {1e3 * limit:.2f} ms")
    for name in peers:
        show(name, f"{seconds[name] / plain:.2f} x plain decoding")
    for name in wide:
        show(name, f"{seconds[name] / seconds[next(iter(wide))]:.2f} x the first")


if __name__ == "__main__":
    launch(main, quick=_QUICK)
