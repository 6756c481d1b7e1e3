"""Prefill: reading given text into a KV cache, chunk by chunk."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specdec.contracts import Cache, History, Model, Nodes
from specdec.ops.rows import write_rows

CHUNK = 128
"""Tokens in one pass: enough to hide reading the weights, and few enough to keep memory linear."""


def chunk_size(capacity: int) -> int:
    return min(CHUNK, capacity)


def prefill(
    model: Model,
    cache: Cache,
    history: History,
    start: Int[Array, " B"],
    stop: Int[Array, " B"],
    taps: tuple[int, ...] = (),
) -> tuple[Cache, tuple[Array, ...]]:
    """Commits `history[start:stop]` to a cache that holds the tokens before `start`.

    Also returns the tapped hidden states, by position. The logits go unused, so XLA drops the head.
    """
    batch, capacity = history.tokens.shape

    def chunk(done: Array) -> Nodes:
        tokens = jnp.clip(history.window(done, chunk_size(capacity)), 0, model.vocab_size - 1)
        nodes = Nodes.chain(tokens, done, jnp.clip(stop - done, 0, tokens.shape[1]))
        return dataclasses.replace(nodes, is_prompt=True)

    def read(carry: tuple[Array, Cache, tuple[Array, ...]]) -> tuple[Array, Cache, tuple]:
        done, cache, kept = carry
        nodes = chunk(done)
        scores, cache = model.extend(cache, nodes, taps)
        kept = tuple(
            write_rows(buffer, done, new, nodes.count)
            for buffer, new in zip(kept, scores.taps, strict=True)
        )
        return done + nodes.count, model.commit(cache, nodes.count), kept

    shapes = jax.eval_shape(lambda: model.extend(cache, chunk(start), taps)[0].taps) if taps else ()
    empty = tuple(jnp.zeros((batch, capacity, tap.shape[-1]), tap.dtype) for tap in shapes)
    _, cache, kept = lax.while_loop(lambda c: (c[0] < stop).any(), read, (start, cache, empty))
    return cache, kept
