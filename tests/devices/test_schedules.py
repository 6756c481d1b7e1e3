"""The scheduler and the engine on meshes, against one device."""

import pytest

import specdec
from specdec import Sampling
from specdec.decoding import compiling
from specdec.models import random_transformer
from tests.drafters.table import DRAFTERS
from tests.runtime.schedules import (
    FULL,
    SYSTEM,
    WINDOWS,
    Bigrams,
    answers,
    check_schedules,
    small_scheduler,
)


@pytest.mark.parametrize(
    ("config", "mesh", "method", "pages"),
    [
        (FULL, "model=2", "draft", 16),
        (FULL, "data=2,model=2", "eagle", 13),
        (WINDOWS, "data=2", "outside", 13),
    ],
)
def test_random_schedules_give_the_tokens_of_one_device(config, mesh, method, pages, monkeypatch):
    monkeypatch.setattr(compiling, "make_room", lambda: None)
    target, draft = (
        random_transformer(config, mesh=mesh),
        random_transformer(config, 1, native=False),
    )
    drafter = Bigrams() if method == "outside" else DRAFTERS[method](target, draft)
    plain = random_transformer(config, native=target.native)
    check_schedules(small_scheduler(target, drafter, pages), plain)


def test_a_prompt_that_enters_beside_a_cached_one_inherits_nothing():
    target, plain = random_transformer(WINDOWS, mesh="data=2"), random_transformer(WINDOWS)
    scheduler = small_scheduler(target, Bigrams(), 13)
    first, _ = answers(scheduler, SYSTEM, SYSTEM[::-1])
    turn, fresh = answers(scheduler, [*SYSTEM, *first.tokens, 3], [4, 5, 6])
    assert turn.stats.reused_tokens and not fresh.stats.reused_tokens
    assert fresh.logprobs == pytest.approx(
        specdec.generate(plain, [4, 5, 6], max_new_tokens=4).logprobs
    )


def test_an_engine_on_a_mesh_refills_reuses_and_mixes_settings():
    target, plain = (
        random_transformer(FULL, mesh="data=2,model=2"),
        random_transformer(FULL, native=False),
    )
    asked = [dict(sampling=Sampling(i % 2), max_new_tokens=5 + 4 * i, seed=i) for i in range(6)]
    with specdec.Engine(target, drafter=Bigrams(), batch_size=2, memory_bytes=2**24) as engine:
        results = [x.result() for x in [engine.submit(SYSTEM, **options) for options in asked]]
    assert [x.tokens for x in results] == [
        specdec.generate(plain, SYSTEM, **x).tokens for x in asked
    ]
    assert [x.stats.drafter["temperature"] for x in results] == [0, 1] * 3
    assert sum(x.stats.reused_tokens == len(SYSTEM) - 1 for x in results) >= 4
