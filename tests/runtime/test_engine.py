"""The engine as its callers see it, on a table that compiles at once."""

import concurrent.futures
import pickle
import threading

import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Engine, Proposal, Sampling, SpecdecError
from specdec.decoding.statistics import Report
from specdec.runtime import inline
from specdec.runtime.batch import Batch
from specdec.runtime.scheduler import Scheduler
from specdec.runtime.sequence import Sequence
from specdec.runtime.turns import Pace
from specdec.testing import TableModel
from tests.runtime.schedules import Bigrams

POISON = 31
TABLE = np.random.default_rng(0).normal(0, 2, (5, 32, 32)).astype(np.float32)
TABLE[:, :, POISON], TABLE[:, POISON] = -np.inf, np.nan
MODEL = TableModel(jnp.asarray(TABLE))
SETTINGS = [Sampling(), Sampling(1), Sampling(0.7, top_k=3), Sampling(2, repetition_penalty=2)]


def options(index):
    return dict(sampling=SETTINGS[index % 4], max_new_tokens=3 + 7 * (index % 5), seed=index)


def alone(index):
    return specdec.generate(MODEL, [index], **options(index))


@pytest.fixture
def held(monkeypatch):
    """Holds every engine before each slice, until it is set."""
    event, step = threading.Event(), Scheduler.step

    def waiting(self, rounds=None):
        assert threading.current_thread() is threading.main_thread() or event.wait(60)
        return step(self, rounds)

    monkeypatch.setattr(Scheduler, "step", waiting)
    yield event
    event.set()


def test_requests_from_many_threads_get_what_they_get_alone():
    with Engine(MODEL, batch_size=2) as engine, concurrent.futures.ThreadPoolExecutor(5) as pool:
        streams = list(pool.map(lambda i: list(engine.submit([i], **options(i))), range(12)))
        assert (engine.waiting, engine.running) == (0, 0)
    for index, pieces in enumerate(streams):
        expected = alone(index)
        assert pieces[-1].result == expected
        assert [piece.token for piece in pieces] == expected.tokens
        assert [piece.logprob for piece in pieces] == expected.logprobs


def test_generate_takes_settings_for_each_prompt():
    each = {name: [options(i)[name] for i in range(7)] for name in options(0)}
    results = specdec.generate(MODEL, [[i] for i in range(7)], batch_size=2, **each)
    assert results == [alone(i) for i in range(7)]
    with pytest.raises(SpecdecError, match="max_new_tokens has 2 entries for 3 prompts"):
        specdec.generate(MODEL, [[1]] * 3, max_new_tokens=[1, 2])


def test_a_free_row_is_refilled_at_once():
    sequences, scheduler = inline.schedule(
        MODEL, [[1]] * 4, max_new_tokens=[30, 10, 10, 10], batch_size=2
    )
    ends = [sequences[0].length for sequence in inline.run(scheduler) if sequence.has_ended]
    assert ends == [10, 20, 30, 30]


@pytest.mark.parametrize(("rate", "ends"), [(1000, [1, 5, 9, 10]), (4, [*range(1, 11)])])
def test_quick_rounds_of_a_stream_share_a_call_but_for_the_first(monkeypatch, rate, ends):
    monkeypatch.setattr(Pace, "note", lambda pace, *_: setattr(pace, "rate", rate))
    _, scheduler = inline.schedule(MODEL, [[1]], max_new_tokens=10)
    assert [sequence.length for sequence in inline.run(scheduler, is_streamed=True)] == ends


def test_a_nan_fails_one_request_and_not_the_next_in_its_row():
    with Engine(MODEL, batch_size=2) as engine:
        first, bad = engine.submit([4], **options(4)), engine.submit([POISON])
        later = engine.submit([3], **options(3))
        with pytest.raises(SpecdecError, match="NaN"):
            list(bad)
        assert [first.result(), later.result()] == [alone(4), alone(3)]


def test_a_nan_does_not_cost_generate_its_other_answers():
    each = {name: [options(i)[name] for i in (4, 0, 3)] for name in options(0)}
    with pytest.raises(SpecdecError, match=r"Prompt 1: .* NaN.* the 2 answers") as caught:
        specdec.generate(MODEL, [[4], [POISON], [3]], batch_size=2, **each)
    assert caught.value.results == [alone(4), None, alone(3)]


def test_a_failure_in_prefill_spares_the_running_rows(monkeypatch):
    read = Batch.read

    def failing(batch, rows, *rest):
        if rows[0].request.prompt == [9]:
            raise MemoryError("no room")
        return read(batch, rows, *rest)

    monkeypatch.setattr(Batch, "read", failing)
    with Engine(MODEL, batch_size=2) as engine:
        first, bad, later = (engine.submit([i], **options(i)) for i in (4, 9, 3))
        with pytest.raises(MemoryError):
            bad.result()
        assert [first.result(), later.result()] == [alone(4), alone(3)]


def test_a_failure_to_spell_one_answer_spares_the_others(held, monkeypatch):
    spell = Sequence.new_pieces

    def failing(self):
        if self.request.prompt == [4]:
            raise LookupError("no such token")
        return spell(self)

    monkeypatch.setattr(Sequence, "new_pieces", failing)
    with Engine(MODEL, batch_size=2) as engine:
        broken, *others = (engine.submit([i], **options(i)) for i in (4, 3, 2))
        held.set()
        with pytest.raises(LookupError):
            broken.result(60)
        assert [each.result(60) for each in others] == [alone(3), alone(2)]


def test_a_failure_in_the_batch_leaves_nobody_waiting(held, monkeypatch):
    advance = Batch.advance

    def failing(batch, rows, *rest):
        if [x.request.prompt for x in rows.values()] == [[4], [2]]:
            raise MemoryError("no room")
        return advance(batch, rows, *rest)

    monkeypatch.setattr(Batch, "advance", failing)
    with Engine(MODEL, batch_size=2) as engine:
        *together, later = [engine.submit([i], max_new_tokens=10**5) for i in (4, 2)] + [
            engine.submit([3], **options(3))
        ]
        held.set()
        for request in together:
            with pytest.raises(MemoryError):
                request.result(timeout=60)
        assert later.result() == alone(3)


def test_the_queue_has_a_limit_and_a_cancelled_request_leaves_it(held):
    with Engine(MODEL, batch_size=2, max_waiting=2) as engine:
        first, second = (engine.submit([i], **options(i)) for i in (1, 2))
        with pytest.raises(Engine.Full):
            engine.submit([3])
        with pytest.raises(TimeoutError):
            first.result(timeout=0)
        assert first.poll() == [] and not first.done
        first.cancel()
        assert first.done and engine.waiting == 1
        with pytest.raises(concurrent.futures.CancelledError):
            first.result()
        held.set()
        assert second.result() == alone(2)


def test_callbacks_can_poll_and_cancel(held):
    with Engine(MODEL, batch_size=2) as engine:
        kept, dropped, pieces = engine.submit([4], **options(4)), engine.submit([1]), []
        kept.on_update(lambda: pieces.extend(kept.poll()))
        dropped.on_update(lambda: dropped.done or not dropped.poll() or dropped.cancel())
        held.set()
        kept.result()
        assert engine.running == 0
    assert [piece.token for piece in pieces] == alone(4).tokens
    with pytest.raises(concurrent.futures.CancelledError):
        dropped.poll()


def test_a_caller_may_extend_the_prompt_tokens_of_a_running_request(held):
    with Engine(MODEL, batch_size=2) as engine:
        request = engine.submit([4], **options(4))
        request.prompt_tokens.append(7)
        held.set()
        result = request.result()
    assert (result.prompt_tokens, result.tokens) == ([4], alone(4).tokens)


def test_closing_cancels_what_is_left(held):
    engine = Engine(MODEL, batch_size=2)
    request = engine.submit([1])
    request.on_update(lambda: request.done and held.set())
    engine.close()
    with pytest.raises(concurrent.futures.CancelledError):
        request.result()
    with pytest.raises(SpecdecError, match="closed"):
        engine.submit([1])
    assert "specdec" not in [thread.name for thread in threading.enumerate()]


def test_bad_requests_are_refused_at_once():
    engine = Engine(MODEL)
    for prompt, bad, message in [
        ([[1], [2]], {}, "one prompt"),
        ([1], {"drafter": None}, "no option 'drafter'"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
    ]:
        with pytest.raises(SpecdecError, match=message):
            engine.submit(prompt, **bad)
    assert engine.waiting == 0


def test_capacity_is_an_upper_limit():
    with Engine(MODEL, batch_size=2, capacity=100) as engine:
        result = engine.submit([2] * 90, max_new_tokens=50).result()
        assert (len(result.tokens), result.finish_reason) == (10, "context")
        with pytest.raises(SpecdecError, match="100 tokens, but this engine has room for 100"):
            engine.submit([2] * 100)


def test_a_budget_that_is_too_small_is_refused(target):
    with pytest.raises(SpecdecError, match="raise memory_bytes"):
        Engine(target, memory_bytes=10_000)


@pytest.mark.slow
def test_rows_go_on_when_a_request_widens_the_batch():
    """A dense cache has to grow, and so has the room for top logprobs."""
    asked = [
        ([2] * 2040, dict(sampling=Sampling(1), max_new_tokens=300, seed=0)),
        ([3], dict(max_new_tokens=30, top_logprobs=25, seed=0, eos_ids=[POISON] * 9)),
    ]
    with Engine(MODEL, batch_size=2) as engine:
        results = [x.result() for x in [engine.submit(prompt, **own) for prompt, own in asked]]
    assert results == [specdec.generate(MODEL, prompt, **own) for prompt, own in asked]


def test_the_drafter_learns_within_a_scope_and_never_across():
    cycle = TableModel(jnp.asarray(9 * np.roll(np.eye(32, dtype=np.float32), 1, 1))[None])
    with Engine(cycle, drafter=Bigrams(), batch_size=2) as engine:

        def answers(*scopes):
            requests = [engine.submit([0], max_new_tokens=20, scope=scope) for scope in scopes]
            return [request.result().stats for request in requests]

        cold, (warm, other) = answers("a")[0], answers("a", "b")
        assert cold.accepted == other.accepted == 0 and warm.accepted == 10
        # The rows that wait for their scope's turn see nothing of the others' rounds.
        assert [x.drafter["rounds"] for x in (warm, other)] == [warm.rounds, other.rounds]
        with pytest.raises(SpecdecError, match="scope must be hashable"):
            engine.submit([0], scope=["a"])
    first, second = specdec.generate(
        cycle, [[0]] * 2, drafter=Bigrams(), max_new_tokens=20, batch_size=1
    )
    assert (first.stats.accepted, second.stats.accepted) == (0, 10)


@specdec.pytree
class Boosted(Sampling):
    boost: float = 0

    def penalized(self, logits, history, path):
        return super().penalized(logits.at[:, 7].add(99 * self.boost), history, path)


def test_the_fields_of_a_users_sampling_keep_their_types():
    sampling = [Boosted(boost=0), Boosted(boost=0.9)]
    plain, boosted = specdec.generate(MODEL, [[1]] * 2, sampling=sampling, max_new_tokens=4)
    assert boosted.tokens == [7] * 4 != plain.tokens


@specdec.pytree
class Faulty(specdec.Drafter):
    keeps_cache: bool = specdec.static(default=False)
    slots = 1

    def init(self, context):
        return context.cache if self.keeps_cache else {"heat": jnp.zeros(())}

    def propose(self, state, context):
        return Proposal.chain(context.history.last(1)), state


def test_a_state_without_rows_is_refused_by_its_name_unless_it_runs_alone(target):
    with pytest.raises(SpecdecError, match=r"Faulty.* `drafter\['heat'\]` has the shape \(\)"):
        Engine(MODEL, drafter=Faulty())
    assert specdec.generate(MODEL, [3], drafter=Faulty(), **options(3)).tokens == alone(3).tokens
    with pytest.raises(SpecdecError, match="not the target's cache"):
        Engine(target, drafter=Faulty(keeps_cache=True))


def test_a_result_holds_kilobytes_whatever_the_drafter_reports():
    table = np.zeros((50_000, 8), np.int32) - 1
    table[7] = range(8)
    report = pickle.dumps(Report({"table": table, "count": np.int32(3)}))
    assert len(report) < 20_000 and pickle.loads(report)["count"] == 3
    np.testing.assert_array_equal(pickle.loads(report)["table"], table)


def test_a_round_is_told_of_the_rows_that_are_about_to_join(monkeypatch):
    seen, advance = [], Batch.advance

    def watched(self, rows, shared, rounds, hurries, joins, is_open):
        seen.append((len(rows), joins))
        return advance(self, rows, shared, rounds, hurries, joins, is_open)

    monkeypatch.setattr(Batch, "advance", watched)
    _, scheduler = inline.schedule(MODEL, [[1], [2], [3], [4]], batch_size=3, max_new_tokens=30)
    for _ in range(3):
        scheduler.prefill(until=np.inf)
        scheduler.decode(1)
    assert seen == [(1, 2), (2, 1), (3, 0)]
