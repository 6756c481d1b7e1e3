"""Fits the estimates of `drafters.Memory`, by replaying recorded answers through its table."""

import functools
import textwrap
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from specdec import Context, History
from specdec.drafters import Memory
from specdec.drafters.memory.estimates import Evidence, Weights
from specdec.drafters.memory.table import KEPT, ORDERS, Table, keys_of
from specdec.testing import TableModel

_HIDDEN, _BATCH = 16, 512
_MOST_POSITIONS, _COLD_ANSWERS, _REPEATED_ANSWERS = 12_000, 45, 6
_REPEATS_SHARE = 0.1
"""Of a kind of text. Its cold and its warm answers share the rest."""

Stream = tuple[Evidence, np.ndarray, float]
"""At some positions: the evidence, what came next as `log_probs` has it, and their share."""


def replay(kinds: Sequence[Sequence[dict[str, Any]]]) -> list[Stream]:
    """Reads each kind of text cold, then with the earlier answers, and then in part again."""
    streams, share = [], (1 - _REPEATS_SHARE) / 2
    for results in kinds:
        cold, again = results[:_COLD_ANSWERS], results[-_REPEATED_ANSWERS:]
        _, *found = read(Memory().init_shared(None), cold, range(len(cold)))
        streams.append((*found, share))
        table, *found = read(Memory().init_shared(None), results, [0] * len(results))
        streams.append((*found, share))
        streams.append((*read(table, again, [0] * len(again))[1:], _REPEATS_SHARE))
    return streams


def read(
    table: Table, results: Sequence[dict[str, Any]], scopes: Sequence[int]
) -> tuple[Table, Evidence, np.ndarray]:
    """Teaches `table` these answers. Also gives what it knew before some of their tokens."""
    found, rng = [], np.random.default_rng(0)
    size = 1 << max(max(x["prompt_tokens"] + x["tokens"]) for x in results).bit_length()
    chance = _MOST_POSITIONS / sum(len(result["tokens"]) for result in results)
    for result, scope in zip(results, scopes, strict=True):
        text, count = result["prompt_tokens"] + result["tokens"], len(result["tokens"])
        # Few shapes, so few compilations.
        text = np.pad(text, (0, -len(text) % (512 if len(text) <= 512 else 2048)))
        top = np.pad(result["top_logprobs"], ((0, -count % 128), (0, 0), (0, 0)))
        given = np.int32(text), len(result["prompt_tokens"]), count, scope
        table, *seen = _read_one(size, table, *given, np.int32(top[..., 0]), np.exp(top[..., 1]))
        kept = np.flatnonzero(rng.random(count) < chance)
        found.append(jax.tree.map(lambda x, kept=kept: np.asarray(x)[kept, 0], seen))
    return table, *jax.tree.map(lambda *parts: np.concatenate(parts), *found)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _read_one(
    size: int, table: Table, text: Any, first: Any, count: Any, scope: Any, *top: Any
) -> Any:
    vocabulary = TableModel(jnp.zeros((1, 1, size)))

    def step(table: Table, given: Any) -> Any:
        index, ids, probs = given
        history, scopes = History(text[None], first + index[None]), jnp.uint32(scope)[None]
        unread: Any = [None] * 4
        context = Context(history, *unread, vocabulary, None, shared=table, scopes=scopes)
        weigh, before = Memory().evidence(context)
        evidence, (tails, _) = weigh(before, history.last(1))
        same = (evidence.tokens[..., None] == ids) & evidence.is_real[..., None]
        wanted = jnp.stack([same[..., 0], (same * probs).sum(-1)], -1)
        wanted = jnp.concatenate([wanted, 1 - wanted.sum(2, keepdims=True)], 2)
        keys = keys_of(tails, ORDERS)
        # Unless the update depends on all that was read, XLA copies the table for it.
        was_read = evidence.features.sum() + wanted.sum() > 0
        is_wanted = jnp.broadcast_to((index < count) & was_read, keys.shape)
        table = table.updated(keys, scopes, None, ids[:KEPT], probs[:KEPT], is_wanted)
        return table, (evidence, wanted)

    table, seen = lax.scan(step, table, (jnp.arange(len(top[0])), *top))
    return table, *seen


def fit(streams: Sequence[Stream], steps: int) -> tuple[Weights, np.ndarray]:
    """The weights, and the loss at each step."""
    rng = np.random.default_rng(0)
    shares = np.concatenate([np.full(len(x), share / len(x)) for _, x, share in streams])
    data = jax.tree.map(lambda *parts: np.concatenate(parts), *(x[:2] for x in streams))
    inputs = data[0].features.shape[-1]
    shapes = (inputs + 1, _HIDDEN), (_HIDDEN + 1, 2)
    weights = tuple(np.float32(rng.normal(0, 0.3, shape)) for shape in shapes)
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.02, steps), weight_decay=0.02)

    @jax.jit
    def run(data: Any, batches: Any) -> Any:
        def step(state: Any, rows: Any) -> Any:
            evidence, wanted = jax.tree.map(lambda x: x[rows], data)
            loss, gradient = jax.value_and_grad(
                lambda x: -(wanted * evidence.log_probs(x)).sum() / len(rows)
            )(state[0])
            updates, moments = optimizer.update(gradient, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), loss

        return lax.scan(step, (weights, optimizer.init(weights)), batches)

    (found, _), losses = run(
        data, rng.choice(len(shares), (steps, _BATCH), p=shares / shares.sum())
    )
    return jax.device_get((found, losses))


def source(weights: Weights) -> str:
    def rows(matrix: np.ndarray) -> str:
        lines = (f"({', '.join(f'{x:.2f}' for x in row)})," for row in matrix)
        return "\n".join(
            textwrap.fill(x, 100, initial_indent=" " * 4, subsequent_indent=" " * 5) for x in lines
        )

    first, second = weights
    return (
        '"""What `python experiments/memory.py --parts=fit` wrote. A bias ends each row."""\n\n'
        f"# fmt: off\nHIDDEN = (\n{rows(first.T)}\n)\nOUTPUT = (\n{rows(second.T)}\n)\n"
    )
