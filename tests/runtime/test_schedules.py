"""A request's tokens depend on its prompt, settings and seed, and on nothing else."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import specdec
from specdec import Engine, Sampling, drafters
from specdec.decoding import compiling, paging
from specdec.early_exit import Calm, EarlyExit
from specdec.models import random_transformer
from specdec.runtime import jobs, sizing
from specdec.runtime.request import UNLIMITED, Options
from specdec.runtime.sequence import Sequence
from tests.drafters.table import DRAFTERS
from tests.runtime.schedules import (
    CONTEXT,
    FULL,
    RECURRENT,
    SYSTEM,
    WINDOWS,
    Bigrams,
    answers,
    check_schedules,
    small_scheduler,
)


@pytest.fixture(autouse=True)
def hostile_memory(monkeypatch):
    """A pool's memory is not cleared, so it may hold anything."""
    allocate = paging.allocate

    def poisoned(*arguments, **options):
        return jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), allocate(*arguments, **options))

    monkeypatch.setattr(paging, "allocate", poisoned)
    monkeypatch.setattr(compiling, "make_room", lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "method", "native"),
    [
        (FULL, "auto", None),
        (FULL, "eagle3", None),
        (FULL, "outside", None),
        (FULL, "draft", False),
        (WINDOWS, "eagle", None),
        (RECURRENT, "draft", None),
    ],
)
def test_random_schedules_give_the_tokens_of_each_request_alone(config, method, native):
    target = random_transformer(config, native=native)
    draft = random_transformer(config, quantize="int4", native=native)
    drafter = Bigrams() if method == "outside" else DRAFTERS[method](target, draft)
    check_schedules(small_scheduler(target, drafter), target)


@pytest.mark.slow
def test_what_cannot_start_again_gets_all_its_pages_at_once():
    target, verifier = random_transformer(FULL), specdec.verifiers.Rejection()
    scheduler = small_scheduler(target, drafters.Lookup(3), verifier=verifier)
    options = dict(sampling=Sampling(1), max_new_tokens=150, seed=[0, 1, 2])
    requests = Options(**options).requests(target, [[1, 2, 1]] * 3)
    sequences = [Sequence(scheduler.decoder, request, CONTEXT) for request in requests]
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.is_busy:
        scheduler.step(1)
    alone = specdec.generate(
        target,
        [[1, 2, 1]] * 3,
        drafter=drafters.Lookup(3),
        verifier=verifier,
        batch_size=1,
        **options,
    )
    assert [x.tokens for x in sequences] == [x.tokens for x in alone] and not scheduler.preemptions


@pytest.mark.slow
@pytest.mark.parametrize(("config", "method"), [(FULL, "block"), (RECURRENT, "draft")])
def test_what_is_reused(config, method):
    target, draft = random_transformer(config), random_transformer(config, quantize="int4")
    drafter, rewinds = DRAFTERS[method](target, draft), config is FULL
    with Engine(target, drafter=drafter, batch_size=1) as engine:

        def answer(prompt, scope=None):
            options = dict(max_new_tokens=9, sampling=Sampling(1), seed=0, scope=scope)
            return engine.submit(prompt, **options).result()

        first, second = answer([*SYSTEM, 1, 2]), answer([*SYSTEM, 1, 2])
        turn = answer([*first.prompt_tokens, *first.tokens, 7, 7])
        other, third = (answer([*SYSTEM[:66], *[i] * 30]) for i in (9, 8))
        # As when a template has ended the prompt with tokens that the next turn lacks.
        long, edited = answer([5] * 76), answer([5] * 72 + [6] * 4)
        results = first, second, turn, other, third, long, edited
        assert [x.stats.reused_tokens for x in results] == [
            0,
            71,
            80,
            64 if rewinds else 32,
            64,
            0,
            64,
        ]
        for scope, result in enumerate(results):
            again = answer(result.prompt_tokens, scope)
            assert (again.stats.reused_tokens, again.tokens) == (0, result.tokens)
            # The statistics are equal too, so the drafter's cache was right.
            assert again == result or not target.native


@pytest.mark.slow
def test_a_prefix_that_is_evicted_as_it_is_reused_leaves_no_wrong_state():
    target = random_transformer(WINDOWS)
    scheduler = small_scheduler(target, None, pages=7)
    (first,) = answers(scheduler, SYSTEM[:66])
    (turn,) = answers(scheduler, [*SYSTEM[:66], *first.tokens, 1, 2, 3, 4, 5])
    (forked,) = answers(scheduler, prompt := [*SYSTEM[:66], 9, 9, 9])
    assert turn.stats.reused_tokens == 69
    assert forked.logprobs == pytest.approx(
        specdec.generate(target, prompt, max_new_tokens=4).logprobs
    )


def test_an_answer_that_cannot_pause_takes_only_its_share_by_default():
    target = random_transformer(dataclasses.replace(FULL, max_context=2**17))
    options = dict(verifier=specdec.verifiers.Rejection(), batch_size=4, memory_bytes=2**24)
    with Engine(target, **options) as engine, engine._lock:
        engine.submit([1], max_new_tokens=UNLIMITED)
        (sequence,) = engine._handles
        assert 1024 < sequence.size <= engine._scheduler.batch.memory.tokens // 4
        engine._handles[sequence].cancel()


def test_a_dense_engine_promises_no_more_than_its_budget_holds():
    lossy = EarlyExit(
        random_transformer(dataclasses.replace(FULL, max_context=2**17, layers=2)), Calm(0.5)
    )
    engine = Engine(lossy, memory_bytes=2**27)
    form = dataclasses.replace(engine._scheduler.batch.form, capacity=engine.capacity)
    sample = Sequence(engine._scheduler.decoder, engine._blank, engine.capacity)
    grown, _ = sizing.fit(engine._scheduler.decoder, form, sample, 2**27, is_open=True)
    assert 2048 <= grown.capacity == engine.capacity < 2**17


def test_a_lossy_targets_caches_are_not_reused(target):
    for model, is_cached in ((target, True), (EarlyExit(target, Calm(0.5)), False)):
        assert small_scheduler(model, None).allocation.pools[0].caches == is_cached


@pytest.mark.slow
def test_every_built_in_state_has_its_rows_on_the_first_axis_and_its_caches_in_pages(target, draft):
    paged = {}
    for name, make in DRAFTERS.items():
        job = next(jobs.plan(target, [[1], [2]], drafter=make(target, draft)))
        paged[name] = sum(number >= paging.DRAFTER for number in job._sizes[1].pools)
    expected = dict.fromkeys(["draft", "lookup_under_draft", "tree", "auto", "fallback"], 1)
    expected |= {"chain": 2, "eagle": 1, "eagle3": 1, "block": 1}
    assert {name: count for name, count in paged.items() if count} == expected
