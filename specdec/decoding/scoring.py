"""Reads a given text block by block, and keeps a summary of the logits at each position."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specdec.contracts import History, Model, Nodes, Processors, Sampling
from specdec.contracts.model import for_texts
from specdec.contracts.processor import LOWEST
from specdec.decoding import top_logprobs as tops
from specdec.decoding.prefill import chunk_size, conditioned, prefill
from specdec.ops.reductions import at_token, first_argmax, log_normalizer, natively

_BLOCK = 32


def summarize_logits(
    model: Model,
    text: History,
    first: int,
    stop: int,
    summarize: Callable[[Float[Array, "T V"], Int[Array, " T"]], Any],
    size: int,
) -> Any:
    """`summarize(logits, positions)` for the tokens from `first` to `stop` of a one-row text.

    It runs under `jit`, a block at a time, and returns arrays of `size` entries from `first` on.
    """

    def stateless(state: None, logits: Array, positions: Array, end: Array) -> tuple[None, Any]:
        return None, summarize(logits, positions)

    return _scan_logits(model, text, first, stop, stateless, None, size)


def _scan_logits(
    model: Model, text: History, first: int, stop: int, summarize: Callable, state: Any, size: int
) -> Any:
    """The same with a state, which `summarize` takes and gives first, as in `lax.scan`.

    Last, it takes the position from which its block holds no real logits.
    """
    capacity, one = text.tokens.shape[1], jnp.ones(1, jnp.int32)
    steps = jnp.arange(_BLOCK)

    def part(found: Any, begin: Any, end: Any) -> Any:
        def read(carry: tuple) -> tuple:
            position, cache, (state, found) = carry
            tokens = jnp.clip(text.window(position - one, _BLOCK), 0, model.vocab_size - 1)
            nodes = Nodes.chain(tokens, position - one, one * jnp.minimum(end - position, _BLOCK))
            scores, cache = model.extend(cache, nodes)
            state, news = summarize(
                state, scores.logits[0].astype(jnp.float32), position + steps, end
            )
            places = position - first + steps
            found = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), found, news)
            return position + _BLOCK, model.commit(cache, nodes.count), (state, found)

        cache = model.init_cache(1, capacity, max(chunk_size(capacity), _BLOCK))
        cache = conditioned(model, for_texts(model, cache, begin * one, begin - first), text.source)
        # The logits for position `p` come from the token at `p - 1`, so reading starts one earlier.
        cache, _ = prefill(model, cache, text, jnp.zeros_like(one), (begin < end) * (begin - one))
        return lax.while_loop(lambda carry: carry[0] < end, read, (begin, cache, found))[2]

    logits = jax.ShapeDtypeStruct((_BLOCK, model.vocab_size), jnp.float32)
    shapes = jax.eval_shape(summarize, state, logits, steps, stop)[1]
    empty = state, jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), shapes)
    if (model.rereads_at or capacity) >= capacity:
        return part(empty, first, stop)[1]
    turn = jnp.clip(model.rereads_at, first, stop)
    return part(part(empty, first, turn), turn, stop)[1]


@jax.jit(static_argnums=4)
def score_text(
    model: Model,
    text: History,
    first: int,
    stop: int,
    width: int,
    sampling: Sampling | None,
    processors: Processors,
) -> tuple[Any, ...]:
    """Each token's logprob, the greedy token, the sampled logprob and the likeliest tokens."""

    def before(position: Any) -> History:
        return dataclasses.replace(text, length=jnp.full(1, position, jnp.int32))

    def draw(processors: Processors, at: tuple[Array, ...]) -> tuple[Processors, Array]:
        assert sampling is not None
        logits, position, is_real = at
        token, no_path = text.tokens[:, position], text.tokens[:, :0]
        processed = processors.only(is_real[None]).apply(logits[None], no_path)
        penalized = sampling.penalized(processed, before(position), no_path)
        logprob = at_token(sampling.log_probs(penalized), token)
        logprob = jnp.where(at_token(penalized, token) > LOWEST, logprob, -jnp.inf)
        return processors.after(token[:, None], jnp.int32(is_real[None])), logprob[0]

    def summarize(processors: Processors, logits: Array, positions: Array, end: Array) -> Any:
        logprobs = at_token(logits, text.tokens[0, positions]) - log_normalizer(logits)
        top, sampled = tops.likeliest(logits, width) if width else None, None
        if sampling is not None:
            processors, sampled = lax.scan(draw, processors, (logits, positions, positions < end))
        return processors, (logprobs, first_argmax(logits), sampled, top)

    started = processors.start(before(first), model.vocab_size)
    with natively(model.skips_dead_tokens):  # As in a round, so that the bits are the same.
        return _scan_logits(model, text, first, stop, summarize, started, text.tokens.shape[1])
