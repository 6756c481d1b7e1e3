"""Plays seeded random schedules in a pool that is too small, and checks each answer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import specdec
from specdec import Proposal, Sampling
from specdec.decoding.decode import make_decoder
from specdec.models import TransformerConfig
from specdec.models.delta_rule import DeltaRule, hybrid
from specdec.processors import Penalties
from specdec.processors.batching import Layout
from specdec.runtime import inline, sizing, warming
from specdec.runtime.form import Form
from specdec.runtime.request import Options
from specdec.runtime.scheduler import Scheduler
from specdec.runtime.sequence import Sequence

CONTEXT, ROWS = 192, 4
FULL = TransformerConfig(vocab_size=32, max_context=CONTEXT, layers=1)
WINDOWS = dataclasses.replace(FULL, layers=2, windows=(8, None))
MIXER = DeltaRule(conv_size=4, key_heads=1, value_heads=2, key_size=8, value_size=8)
RECURRENT = hybrid(dataclasses.replace(FULL, layers=2, head_norms=True), MIXER, [False, True])
SYSTEM = np.random.default_rng(0).integers(0, 32, 70).tolist()


@specdec.pytree
class Bigrams(specdec.Drafter):
    """A user's drafter. All rows learn what follows a token, and each counts its rounds."""

    slots = 1

    def init_shared(self, target):
        return jnp.full(target.vocab_size, -1)

    def init(self, context):
        return jnp.zeros_like(context.room), context.sampling.temperature

    def propose(self, state, context):
        guess = context.shared[context.history.last(1)]
        return Proposal.chain(guess, jnp.int32(guess[:, 0] >= 0)), state

    def observe(self, state, context, review):
        return state[0] + 1, state[1]

    def learn(self, shared, context, review):
        before, after = context.history.last(2).T
        return shared.at[jnp.where(context.room > 0, before, len(shared))].set(after, mode="drop")

    def report(self, state):
        return {"rounds": state[0], "temperature": state[1]}


def random_options(rng):
    filters = dict(top_k=rng.choice([0, 5]), top_p=rng.choice([1, 0.8]), min_p=rng.choice([0, 0.1]))
    penalty = rng.choice([1, 1.5])
    return dict(
        sampling=Sampling(rng.choice([0, 0.6, 1.4]), repetition_penalty=penalty, **filters),
        max_new_tokens=int(rng.choice([0, 3, 20, 70, 100])),
        seed=int(rng.integers(2**40)),
        eos_ids=rng.integers(0, 32, int(rng.random() < 0.2)).tolist(),
        processors=[Penalties(rng.choice([0, 0.5]), 0.1)] * int(rng.random() < 0.5),
    )


def random_prompt(rng, earlier):
    """A new text, one after the system prompt, an earlier prompt, or an earlier one's next turn."""
    new, kind = rng.integers(0, 32, rng.integers(1, 30)).tolist(), rng.integers(4)
    if kind < 2 or not earlier:
        return new if kind == 0 else SYSTEM + new
    result = earlier[rng.integers(len(earlier))]
    text = result.prompt_tokens + (result.tokens + new) * int(kind == 3)
    return text[: CONTEXT - 4]


def small_scheduler(target, drafter, pages=16, verifier=None):
    decoder = inline.on_devices(make_decoder(target, drafter, verifier))
    (request,) = Options(processors=[Penalties()]).requests(target, [[1]])
    form, sample = (
        Form(ROWS, CONTEXT, Layout.of([request.processors])),
        Sequence(decoder, request, CONTEXT),
    )
    form, memory = sizing.fit(decoder, form, sample, 2**28, is_open=True)
    return Scheduler(decoder, form, dataclasses.replace(memory, pages=pages), is_open=True)


def check_sound(sequence):
    """After a NaN the scheduler tries again without reuse, which would hide a wrong prefix."""
    assert sequence.error is None and (sequence.may_reuse or not sequence.budget)


def answers(scheduler, *prompts):
    """Greedy answers of four tokens to prompts that arrive together."""
    requests = Options(max_new_tokens=4).requests(scheduler.decoder.target, prompts)
    sequences = [Sequence(scheduler.decoder, request, CONTEXT) for request in requests]
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.is_busy:
        scheduler.step(1)
    for sequence in sequences:
        check_sound(sequence)
    return [sequence.result() for sequence in sequences]


def play(scheduler, seed):
    """Submits, cancels and steps at random. Returns what was not cancelled, with its options."""
    rng, decoder = np.random.default_rng(seed), scheduler.decoder
    unfinished, results, asked, step = {}, [], [], 0
    while (step := step + 1) < 150 or unfinished:
        for _ in range(rng.poisson(0.8 if step % 50 < 10 else 0.05) if step < 150 else 0):
            options = random_options(rng)
            (request,) = Options(**options).requests(decoder.target, [random_prompt(rng, results)])
            request = dataclasses.replace(request, scope=rng.random() < 0.2)
            scheduler.add(sequence := Sequence(decoder, request, CONTEXT))
            unfinished[sequence] = options
        if unfinished and rng.random() < 0.02:
            scheduler.remove(sequence := list(unfinished)[rng.integers(len(unfinished))])
            del unfinished[sequence]
        for sequence in scheduler.step(int(rng.choice([1, 1, 1, 3]))):
            if sequence.has_ended:
                check_sound(sequence)
                results.append(sequence.result())
                asked.append(unfinished.pop(sequence))
    assert not scheduler.is_busy and len(results) > 10
    for pool in scheduler.allocation.pools:
        assert pool.spare == scheduler.batch.memory.pages, "a page was never given back"
    return results, asked


def check_schedules(scheduler, plain):
    """`plain` is the same target on one device."""
    compiled, results = [], []

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    (like,) = Options().requests(scheduler.decoder.target, [[1]])
    for group in warming.blanks(scheduler, like, CONTEXT):
        for sequence in group:
            scheduler.add(sequence)
        while scheduler.is_busy:
            scheduler.step(1)
    for seed in range(8):
        jax.monitoring.register_event_duration_secs_listener(listen)
        found, asked = play(scheduler, seed)
        jax.monitoring.unregister_event_duration_listener(listen)
        assert not compiled, "warming up must compile everything"
        for result, options in zip(found, asked, strict=True):
            alone = specdec.generate(plain, result.prompt_tokens, **options)
            assert (result.tokens, result.finish_reason) == (alone.tokens, alone.finish_reason)
            is_native = plain.native and scheduler.decoder.target.native
            np.testing.assert_allclose(result.logprobs, alone.logprobs, 0, 1e-4 * (not is_native))
        results += found
        shares_pages = sum(result.stats.reused_tokens > 32 for result in results) > 2
        if seed and scheduler.preemptions > 2 and shares_pages:
            assert any(result.stats.accepted for result in results)
            return
    raise AssertionError("These schedules hardly preempt, or hardly share pages.")
