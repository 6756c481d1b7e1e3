"""Swapping an engine's weights, and several samples of one prompt."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Engine, Sampling, SpecdecError, drafters, early_exit
from specdec.decoding.decode import make_decoder
from specdec.models import TransformerConfig, random_transformer
from specdec.runtime import swapping
from specdec.runtime.scheduler import Scheduler
from specdec.testing import TableModel
from tests.runtime.schedules import Bigrams
from tests.runtime.test_engine import held  # noqa: F401

CONFIG = TransformerConfig(vocab_size=32, max_context=128)
PROMPT = np.random.default_rng(0).integers(0, 32, 70).tolist()
OPTIONS = dict(sampling=Sampling(1.0), max_new_tokens=12)


def table(seed):
    return TableModel(jnp.asarray(np.random.default_rng(seed).normal(0, 2, (5, 32, 32)), "float32"))


def samples(engine, seeds=(0, 1, 2)):
    with engine._lock:  # They arrive together, so every call takes the same programs.
        handles = [engine.submit(PROMPT, seed=seed, **OPTIONS) for seed in seeds]
    return [handle.result(120) for handle in handles]


def answers(results):
    return [(x.tokens, x.logprobs, x.sampled_logprobs) for x in results]


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * event.startswith("/jax/core/compile/"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_an_updated_engine_is_a_fresh_one_and_compiles_nothing(compilations):
    old, new = (random_transformer(CONFIG, seed) for seed in (0, 1))
    committed = jax.device_put(new, jax.devices()[0])  # As a trainer's arrays are.
    with Engine(old, batch_size=3) as engine, Engine(new, batch_size=3) as fresh:
        before, expected = samples(engine), samples(fresh)
        compilations.clear()
        engine.update(target=committed)
        after = samples(engine)
        assert compilations == [] and engine.target is committed
    assert after == expected and answers(after) != answers(before)
    # The first reuses nothing of the old weights, and the others all of its prompt.
    assert [x.stats.reused_tokens for x in after] == [0, 69, 69]
    assert len({tuple(x.tokens) for x in after}) == 3


@pytest.mark.slow
def test_the_samples_of_a_prompt_hold_its_whole_pages_once(monkeypatch):
    tables, decode = [], Scheduler.decode

    def noting(self, rounds=None):
        tables.extend(x.pages[:] for x in self._rows.values())
        return decode(self, rounds)

    monkeypatch.setattr(Scheduler, "decode", noting)
    model = random_transformer(CONFIG)
    results = specdec.generate(model, [PROMPT] * 3, seed=7, **OPTIONS)
    assert [x.stats.reused_tokens for x in results] == [0, 69, 69]
    assert [len({pages[i] for pages in tables[:3]}) for i in range(3)] == [1, 1, 3]
    assert len({x.seed for x in results}) == len({tuple(x.tokens) for x in results}) == 3


def test_each_request_has_the_weights_of_when_it_was_submitted(held):  # noqa: F811
    models, handles = [table(seed) for seed in range(3)], []
    with Engine(models[0], batch_size=2) as engine:
        for model in models:
            engine.update(target=model)
            handles.append([engine.submit(PROMPT, seed=seed, **OPTIONS) for seed in range(4)])
        for group in handles:
            group.pop().cancel()
        held.set()
        for model, group in zip(models, handles, strict=True):
            expected = specdec.generate(model, [PROMPT] * 3, seed=range(3), **OPTIONS)
            assert answers(x.result(60) for x in group) == answers(expected)
        assert (engine.waiting, engine.running) == (0, 0)


@pytest.mark.slow
def test_the_old_weights_are_freed_and_what_the_drafter_has_learnt_stays():
    old = table(0)
    watched = weakref.ref(*jax.tree.leaves(old))
    with Engine(old, drafter=Bigrams(), batch_size=2) as engine:
        first = samples(engine, [0])
        engine.update(target=jax.tree.map(jnp.copy, old))
        del old
        second = samples(engine, [0])
        gc.collect()
        assert watched() is None
    assert answers(first) == answers(second)
    assert second[0].stats.accepted > first[0].stats.accepted


@pytest.mark.slow
def test_a_new_drafter_drafts_and_one_that_holds_the_target_follows_it():
    old, new = table(0), table(1)
    with Engine(old, drafter=drafters.DraftModel(old, length=3), batch_size=2) as engine:
        engine.update(target=new)
        (followed,) = samples(engine, [0])
        engine.update(drafter=drafters.DraftModel(old, length=3))
        (stale,) = samples(engine, [0])
    assert answers([followed]) == answers([stale])
    assert followed.stats.acceptance_rate == 1 and stale.stats.acceptance_rate < 0.6


@pytest.mark.slow
def test_a_drafter_is_not_refused_for_the_weights_that_it_was_made_with():
    old, new = (random_transformer(CONFIG, seed) for seed in (0, 1))
    drafter = early_exit.SelfDraft(early_exit.View.first(old, 1))
    decoder = swapping.replaced(make_decoder(old, drafter), new, None)
    decoder.drafter.check(new)
    with pytest.raises(SpecdecError, match="made from"):
        swapping.replaced(decoder, None, drafter)


def test_another_form_is_refused_by_name_and_changes_nothing():
    model = random_transformer(CONFIG, native=False)
    donated = jax.tree.map(jnp.copy, model)
    donated.params["final_norm"]["weight"].delete()
    wider = dataclasses.replace(CONFIG, vocab_size=33)
    with Engine(model, drafter=drafters.Lookup(length=3)) as engine:
        for given, message in [
            ({}, "needs a target"),
            ({"target": model.params}, "target must be a Model"),
            ({"target": table(0)}, "`target` is a TableModel, and was a Transformer"),
            ({"target": random_transformer(wider, native=False)}, r"`target\.config` is"),
            ({"target": random_transformer(CONFIG, native=False, quantize="int8")}, "Quantized"),
            ({"target": jax.tree.map(jnp.bfloat16, model)}, r"embedding.*is bfloat16\["),
            ({"target": donated}, "final_norm.* has been deleted"),
            ({"target": model, "drafter": drafters.Lookup(length=4)}, "length` is 4, and was 3"),
        ]:
            before = engine._decoder
            with pytest.raises(SpecdecError, match=message):
                engine.update(**given)
            assert engine._decoder is before and engine.target is model
    with pytest.raises(SpecdecError, match="closed"):
        engine.update(target=model)
