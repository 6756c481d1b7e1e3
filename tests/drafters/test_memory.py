"""Drafting from memory: its table, its scopes and its files."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import specdec
from specdec import Engine, History, Sampling, SharedState, SpecdecError, drafters
from specdec.contracts import ModelInfo
from specdec.drafters import Memory
from specdec.drafters.memory import copies, table
from specdec.drafters.memory.drafter import Repeats
from specdec.runtime.batch import Batch
from specdec.testing import TableModel
from tests.analysis.conftest import Named, letters
from tests.runtime.schedules import Bigrams

SMALL = Memory(size=4096)


def model(seed):
    """Its next token depends on the position, so only an earlier answer predicts it well."""
    return TableModel(jnp.asarray(np.random.default_rng(seed).normal(0, 3, (101, 200, 200)), "f"))


MODEL = model(0)


def answer(target=MODEL, prompt=(1, 2, 3), **options):
    return specdec.generate(target, [*prompt], **{"max_new_tokens": 60, "seed": 0} | options)


def remembered(target=MODEL, **options):
    answer(target, drafter=SMALL, shared=(shared := SharedState()), **options)
    return Memory.of(shared)


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(0.8, top_p=0.9), Sampling(repetition_penalty=9)]
)
def test_a_cold_a_warm_and_a_wrong_memory_give_the_same_tokens(sampling):
    plain, warm = answer(sampling=sampling), remembered(sampling=sampling)
    # The same n-grams, each with other tokens after it.
    shifted = np.array(warm.start)
    shifted[:, 3:] += np.uint32(7 << 12)
    shifted[:, 1] += np.uint32(5 * 7 << 12)
    wrong = dataclasses.replace(warm, start=shifted)
    results = [answer(drafter=each, sampling=sampling) for each in (SMALL, warm, wrong)]
    assert [(x.tokens, x.logprobs) for x in results] == [(plain.tokens, plain.logprobs)] * 3
    cold, warm, wrong = (x.stats for x in results)
    assert warm.acceptance_length > 3 > 1.5 > cold.acceptance_length
    assert wrong.drafted > 300 and wrong.acceptance_length < 1.5


@pytest.mark.slow
def test_it_learns_from_rejected_nodes():
    successor = TableModel(jnp.asarray(9 * np.roll(np.eye(200, dtype="f"), 1, 1))[None])
    successor = TableModel(jnp.broadcast_to(successor.table, MODEL.table.shape))
    options = dict(drafter=SMALL, shared=SharedState())
    # The prompt has 50 after 7, so that is drafted, and rejected in favour of 8.
    first = answer(successor, [7, 50, 7], max_new_tokens=2, **options)
    assert first.tokens == [8, 9] and not first.stats.accepted
    assert answer(successor, [50], max_new_tokens=2, **options).stats.accepted == 1


@pytest.mark.slow
def test_beside_a_draft_it_drafts_repeats_and_nothing_else():
    options = dict(drafter=Repeats(size=4096), shared=SharedState(), prompt=range(30))
    first, again = answer(**options), answer(**options)
    assert first.tokens == again.tokens == answer(prompt=range(30)).tokens
    assert first.stats.drafted == 0 and again.stats.rounds == 4


def test_a_match_is_found_however_far_back_it_lies():
    rng, search = np.random.default_rng(0), jax.jit(copies.searched_text)
    for length, place in ((8000, 30), (8000, 1020), (8000, 6900), (2100, 12), (1500, 100)):
        text = rng.integers(10, 1000, 8192)
        text[place - 8 : place + 1], text[length - 8 : length] = range(9), range(8)
        (found,) = np.asarray(search(History(jnp.asarray(text[None]), jnp.array([length]))))
        assert found[-1024:].tolist() == text[length - 1024 : length].tolist()
        assert (found == 8).sum() == 1 and found[found.tolist().index(8) - 8] == 0


def test_a_table_averages_and_drops_the_entry_that_was_written_longest_ago():
    held, scope = table.Table.empty(table.WAYS), jnp.uint32([0])

    @jax.jit
    def teach(held, key, token):
        return held.updated(key[None], scope, None, token[None], jnp.ones(1), jnp.array([True]))

    for key, token in ((1, 5), (2, 5), (3, 5), (4, 5), (1, 6), (1, 6), (1, 6), (9, 7)):
        held = teach(held, jnp.uint32(key), jnp.int32(token))
    found = held.find(jnp.uint32([1, 2, 3, 4, 9]), scope, None)
    assert found.counts.tolist() == [4, 0, 1, 1, 1] and found.tokens[0, :2].tolist() == [6, 5]
    np.testing.assert_allclose(found.probs[0], [0.75, 0.25, 0, 0, 0], atol=1e-3)
    # In a table of one bucket, only the scope's number keeps another scope out.
    assert not held.find(jnp.uint32([1, 3, 4, 9]), scope + 1, None).counts.any()


@pytest.fixture
def widths(monkeypatch):
    """How many rows each slice ran."""
    seen, advance = [], Batch.advance

    def counted(self, rows, *arguments):
        seen.append(len(rows))
        return advance(self, rows, *arguments)

    monkeypatch.setattr(Batch, "advance", counted)
    return seen


def together(engine, *wishes):
    with engine._lock:  # So that they arrive at once.
        requests = [engine.submit([1, 2, 3], max_new_tokens=60, **wish) for wish in wishes]
    return [request.result().stats for request in requests]


@pytest.mark.slow
def test_scopes_run_in_one_batch_and_learn_nothing_from_each_other(widths):
    shared = SharedState()
    # Scopes get random places, so the table must have room for all of them.
    with Engine(MODEL, drafter=Memory(size=1 << 17), batch_size=3, shared=shared) as engine:
        a, b, private = {"scope": "a"}, {"scope": "b"}, {"scope": "a", "remember": False}
        cold = together(engine, private) + together(engine, private, private, a)
        assert max(widths) == 3
        warm, *others = together(engine, a, b, private)
        assert warm.rounds < 15 < 50 < min(stats.rounds for stats in cold + others)
        engine.submit([9], max_new_tokens=60, scope="c").result()
    assert answer(drafter=Memory.of(shared, "a")).stats.rounds < 15
    assert answer(drafter=Memory.of(shared, "c")).stats.rounds > 50
    assert not Memory.of(shared).start.any()
    with pytest.raises(SpecdecError, match="learnt in the scope 'd'"):
        Memory.of(shared, "d")


@pytest.mark.slow
def test_rows_that_share_nothing_run_in_one_batch_with_any_drafter(widths):
    with Engine(MODEL, drafter=Bigrams(), batch_size=2) as engine:
        assert together(engine, {})[0].drafted > 0
        found = together(engine, {"remember": False}, {"remember": False})
    assert [stats.drafted for stats in found] == [0, 0] and max(widths) == 2


def test_one_member_that_ignores_scopes_makes_them_take_turns():
    def separates(drafter):
        return drafter.separates_scopes(jax.eval_shape(drafter.init_shared, MODEL))

    assert separates(drafters.Merge([SMALL, drafters.DraftModel(MODEL)]))
    assert not separates(drafters.Merge([SMALL, Bigrams()]))


def test_the_table_counts_in_an_engines_budget():
    Engine(MODEL, drafter=SMALL, batch_size=1, memory_bytes=2**24).close()
    with pytest.raises(SpecdecError, match="raise memory_bytes"):
        Engine(MODEL, drafter=Memory(), batch_size=1, memory_bytes=2**24)


def test_a_shared_state_refuses_another_drafter():
    answer(drafter=SMALL, shared=(shared := SharedState()))
    with pytest.raises(SpecdecError, match="another kind of drafter"):
        answer(drafter=Bigrams(), shared=shared)
    with pytest.raises(SpecdecError, match="has not been used with a Memory"):
        Memory.of(SharedState())


def test_a_saved_memory_keeps_what_it_started_with_and_what_it_has_learnt(tmp_path):
    remembered().save(path := tmp_path / "memory")
    answer(prompt=[9], drafter=Memory.load(path, MODEL), shared=(shared := SharedState()))
    Memory.of(shared).save(path)
    for prompt in ([1, 2, 3], [9]):
        assert answer(prompt=prompt, drafter=Memory.load(path, MODEL)).stats.acceptance_length > 5


def test_a_file_of_the_first_version_still_drafts(pytestconfig):
    memory = Memory.load(pytestconfig.rootpath / "tests/drafters/version_1.memory", MODEL)
    assert answer(drafter=memory).stats.acceptance_length > 5


def test_a_file_that_is_not_this_models_memory_is_refused_by_name_and_left_alone(tmp_path):
    (memory := remembered()).save(path := tmp_path / "memory")
    whole, later = path.read_bytes(), {"format": "specdec-memory", "version": "2"}
    for content, complaint in (
        (whole[:-1] + bytes([whole[-1] ^ 1]), "is damaged"),
        (whole.replace(b"200 ids", b"201 ids"), "is damaged"),
        (whole[: len(whole) // 2], "is damaged"),
        (b"My notes", "is not a memory file"),
        (safetensors.numpy.save({}, later), "has format version '2'"),
    ):
        path.write_bytes(content)
        for attempt in (lambda: Memory.load(path, MODEL), lambda: memory.save(path)):
            with pytest.raises(SpecdecError, match=f"{re.escape(str(path))} {complaint}"):
                attempt()
        assert path.read_bytes() == content

    path.write_bytes(whole)
    other = Named(MODEL.table, ModelInfo("other", letters()))
    for attempt in (
        lambda: Memory.load(path, other),
        lambda: dataclasses.replace(memory, tokenizer=letters().fingerprint).save(path),
    ):
        with pytest.raises(SpecdecError, match=f"{re.escape(str(path))} .* another tokenizer"):
            attempt()
    with pytest.raises(SpecdecError, match="another tokenizer"):
        answer(other, drafter=memory)
    assert path.read_bytes() == whole and [*tmp_path.iterdir()] == [path]
