"""Timing a head's drafting, which has no model's pass to time."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from specdec import clock
from specdec.contracts import (
    Context,
    Distributions,
    Drafter,
    History,
    Model,
    Nodes,
    Noise,
    Review,
    Sampling,
    State,
    Taps,
)
from specdec.decoding.hosts import from_first_host
from specdec.decoding.rounds import admit
from specdec.drafters.adaptive.pass_times import PassTimer, timed_capacity

_PROMPT, _ROUNDS = 64, 4
_ACCEPTED = 4
"""The draft tokens that count as accepted in each round, if the drafter goes that deep."""


def drafting_costs(
    target: Model,
    drafters: Sequence[Drafter],
    batch: int = 1,
    repeats: int = 2,
    sampling: Sampling | None = None,
) -> tuple[float, list[float]]:
    """The seconds of the target's plain pass, and each drafter's round as a share of that.

    A round is `propose` and `observe`, on random hidden states.
    """
    plain = PassTimer(target, batch, 1)
    timers = [_timer(target, drafter, batch, sampling or Sampling()) for drafter in drafters]
    trials = dict(enumerate([functools.partial(plain, 1), *timers]))
    readings = np.array(list(clock.take_turns(trials, repeats, warm_up=False).values())).T
    return float(np.median(readings[:, 0])), np.median(
        readings[:, 1:] / readings[:, :1], 0
    ).tolist()


def _timer(target: Model, drafter: Drafter, batch: int, sampling: Sampling) -> functools.partial:
    start = _start(target, drafter, sampling, batch)

    def seconds(rounds: int) -> float:
        elapsed = np.array(clock.timed(_rounds, target, drafter, *start, rounds)[1])
        return float(from_first_host(target, elapsed)) / rounds

    seconds(1)  # Compiles.
    return functools.partial(seconds, _ROUNDS)


@functools.partial(jax.jit, static_argnames="batch")
def _start(
    target: Model, drafter: Drafter, sampling: Sampling, batch: int
) -> tuple[Context, State]:
    """The context has no target, whose weights a program would copy to return them."""
    capacity = timed_capacity(target, _PROMPT + _ROUNDS * (_ACCEPTED + 1))
    length, key = jnp.full(batch, _PROMPT, jnp.int32), jax.random.key(0)
    history = History(jax.random.randint(key, (batch, capacity), 0, target.vocab_size), length)
    cache = target.commit(target.init_cache(batch, capacity, _PROMPT), length - 1)
    nodes = Nodes.chain(history.last(1), length - 1, jnp.ones_like(length))
    shapes = jax.eval_shape(lambda: target.extend(cache, nodes, drafter.taps)[0].taps)
    taps = tuple(jax.random.normal(key, (batch, capacity, x.shape[-1]), x.dtype) for x in shapes)
    noise = Noise.from_seeds(jnp.arange(batch))
    hidden = Taps(tuple(tap[:, None] for tap in taps), drafter.taps)
    context = Context(history, length, length, sampling, noise, target, cache, taps, hidden=hidden)
    state = drafter.read_prompt(drafter.init(context), context, jnp.int32(_PROMPT))
    return dataclasses.replace(context, target=None), state  # type: ignore[arg-type]


@jax.jit
def _rounds(
    target: Model, drafter: Drafter, start: Context, state: State, rounds: int
) -> tuple[History, State]:
    batch = len(start.room)
    accepted = jnp.full(batch, min(_ACCEPTED, drafter.depth), jnp.int32)
    slots = jnp.broadcast_to(jnp.arange(drafter.slots), (batch, drafter.slots))

    def play(_: Array, carry: tuple[History, State]) -> tuple[History, State]:
        history, state = carry
        context = dataclasses.replace(
            start, history=history, settled=history.length, target=target, taps=()
        )
        proposal, state = drafter.propose(state, context)
        proposal, shape = admit(drafter, proposal, context)
        # The next round depends on every draft token, so that XLA can drop none of the work.
        mixed = proposal.tokens.sum(1, keepdims=True) % target.vocab_size
        nodes = (mixed + jnp.arange(drafter.slots + 1)) % _PROMPT
        taps = tuple(jnp.take_along_axis(tap, nodes[..., None], 1) for tap in start.taps)
        logits = jnp.zeros((*nodes.shape, target.vocab_size), jnp.float32)
        scored = Distributions(logits, proposal.tokens, shape, history, start.sampling)
        review = Review(proposal, slots, slots[:, : drafter.depth], accepted, scored, taps)
        history = history.append(jnp.repeat(mixed, _ACCEPTED + 1, 1), accepted + 1)
        context = dataclasses.replace(context, history=history, settled=history.length)
        return history, drafter.observe(state, context, review)

    return lax.fori_loop(0, rounds, play, (start.history, state))
