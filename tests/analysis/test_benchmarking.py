import dataclasses
import json

import jax
import numpy as np
import pytest

import specdec
from specdec import drafters, verifiers
from specdec.analysis import Contestant, Report, benchmark, exits
from specdec.analysis.bench import timing
from specdec.analysis.bench.answers import by_position, stretch
from specdec.analysis.bench.intervals import of_totals
from specdec.analysis.bench.verdicts import verdict
from specdec.decoding.statistics import Stats
from specdec.io.prompts import PromptRecord
from specdec.ops import host
from specdec.runtime import jobs, phases
from tests.analysis.conftest import Named
from tests.runtime.schedules import Bigrams

pytestmark = pytest.mark.usefixtures("made_up_passes")

PROMPTS = ["abc", "lkj", "ffa"]


def test_counts_are_those_of_generate_and_a_lossy_method_is_named(models):
    drafter = drafters.DraftModel(models["small"], length=3)
    methods = {"draft": drafter, "loose": Contestant(drafter, verifiers.Threshold(1e-6))}
    report = benchmark(models["big"], methods, PROMPTS, max_new_tokens=24)
    results = specdec.generate(
        models["big"], PROMPTS, drafter=drafter, max_new_tokens=24, batch_size=1
    )
    draft, loose = report.overall["draft"], report.overall["loose"]
    assert (draft.tokens, draft.matched, draft.exact) == (72, 3, True)
    assert draft.rounds == sum(result.stats.rounds for result in results)
    assert draft.accepted == sum(result.stats.accepted for result in results)
    assert not loose.exact and loose.matched < 3 and loose.logprob < draft.logprob
    assert "LOSSY" in str(report) and "Use loose" not in str(report)


def test_shared_state_is_carried_from_prompt_to_prompt_and_the_report_says_so(models):
    def run(prompts, **options):
        methods = {"mine": Bigrams(), "lookup": drafters.Lookup()}
        return benchmark(models["big"], methods, prompts, max_new_tokens=24, **options)

    def rounds(prompts):
        options = dict(drafter=Bigrams(), max_new_tokens=24, batch_size=1)
        return sum(x.stats.rounds for x in specdec.generate(models["big"], prompts, **options))

    warm, cold = run(["abc", "abc"]), run(["abc", "abc"], cold=True)
    # So neither the warm-up nor plain decoding has taught it anything.
    assert warm.overall["mine"].rounds == rounds(["abc", "abc"]) < 2 * rounds(["abc"])
    assert cold.overall["mine"].rounds == 2 * rounds(["abc"])
    assert "mine (warm)" in str(warm) and "mine (cold)" in str(cold)
    assert "seen 1 of the prompts answered" in verdict(warm.overall)[0]
    assert warm.overall["lookup"].warmth is None


def test_a_lossy_target_is_scored_by_the_baseline(models):
    other = Contestant(drafters.Plain(), target=models["small"])
    report = benchmark(models["big"], {"other": other}, PROMPTS, max_new_tokens=24)
    answers = specdec.generate(models["small"], PROMPTS, max_new_tokens=24, batch_size=1)
    judged = -np.log(exits.fidelity(models["big"], answers).perplexity)
    assert report.overall["other"].logprob == pytest.approx(judged, abs=1e-4)
    assert judged < np.mean([answer.logprobs for answer in answers]) - 0.01


def test_a_killed_run_goes_on_without_measuring_again(models, tmp_path):
    def run(**options):
        methods = {"draft": drafters.DraftModel(models["small"], length=3)}
        return benchmark(models["big"], methods, PROMPTS, out=tmp_path, **options)

    def kill(step, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(progress=kill)
    path = tmp_path / "results.jsonl"
    before = path.read_bytes()
    path.write_bytes(before + b'{"batch": 2, "tur')
    with pytest.warns(UserWarning, match="2 of 3 batches"):
        assert run().overall["draft"].answers == 3
    assert path.read_bytes().startswith(before)
    written = {"results.jsonl", "report.txt", "report.csv", "report.html", "table.tex"}
    assert {file.name for file in tmp_path.iterdir()} == written
    with pytest.raises(specdec.SpecdecError, match=r"cold was.*seed was 0.*overwrite"):
        run(seed=1, cold=True)
    assert run(seed=1, overwrite=True).config["seed"] == 1


def test_a_second_turn_follows_the_first_answer(models, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"turns": ["abc", "de"]}\n')
    report = benchmark(models["big"], {}, tmp_path / "in.jsonl", max_new_tokens=10, out=tmp_path)
    entry = json.loads((tmp_path / "results.jsonl").read_text().splitlines()[-1])
    assert [turn["plain"]["rows"][0]["prompt_tokens"] for turn in entry["turns"]] == [3, 3 + 10 + 2]
    assert [(x.turn, x.prompt) for x in report.answers] == [(1, "abc"), (2, "de")]


@pytest.mark.parametrize("rows", [{"batch_size": 2}, {"concurrency": 2}])
def test_categories_and_answers_are_those_of_single_prompts_in_any_batch(models, rows):
    drafter, prompts = drafters.DraftModel(models["small"], length=3), [*PROMPTS, "b", "ck", "ee"]
    records = [PromptRecord((x,), None, x, "xy"[i % 2], i) for i, x in enumerate(prompts)]
    report = benchmark(models["big"], {"m": drafter}, records, max_new_tokens=24, **rows)
    alone = specdec.generate(
        models["big"], prompts, drafter=drafter, max_new_tokens=24, batch_size=1
    )
    assert list(report.categories) == ["x", "y"]
    for group, own in zip(report.categories.values(), (alone[::2], alone[1::2]), strict=True):
        pooled = Stats.pooled([result.stats for result in own])
        counts = [(len(result.tokens), result.stats.rounds) for result in own]
        assert group["m"].acceptance_length == of_totals(counts, np.divide)
        assert group["m"].offered_by_depth == pooled.offered_by_depth
        assert sum(part.rounds for part in group["m"].by_position) == pooled.rounds
    answers = [answer for answer in report.answers if answer.method == "m"]
    for answer, result in zip(answers, alone, strict=True):
        assert answer.text == result.text == "".join(span.text for span in answer.spans)
        assert [x for span in answer.spans for x in span.accepted] == result.stats.from_drafter
    assert report.overall["plain"].mean_rows == pytest.approx(2)
    # Refilled rows do not wait for the slower answer of a pair.
    rounds = [result.stats.rounds for result in alone]
    waiting = sum(rounds) / sum(map(max, rounds[::2], rounds[1::2]))
    assert (report.overall["m"].mean_rows == pytest.approx(waiting)) == ("batch_size" in rows)


def test_a_round_counts_where_it_starts():
    found = by_position("0" * 14 + "1110" + "0" * 14 + "11")
    assert found == {"tokens_by_place": [18, 14, 2], "rounds_by_place": [15, 14, 1]}
    assert [stretch(place) for place in range(3)] == [(1, 16), (17, 32), (33, 64)]


def test_the_clock_is_read_between_drafting_and_verifying(models):
    """The drafter and the target leave marks among the readings, so no time is compared."""

    def marking(label):
        def mark(result, values):
            phases._readings.append(label)
            result[:] = values

        mark.__name__ = label
        call = host.function(mark)
        return lambda x: call(x.size, x.ravel()).reshape(x.shape)

    drafts, verifies = marking("draft"), marking("verify")

    @specdec.pytree
    class Target(Named):
        def extend(self, cache, nodes, taps=()):
            marked = dataclasses.replace(nodes, tokens=verifies(nodes.tokens))
            return Named.extend(self, cache, marked, taps)

    target = Target(models["big"].table, models["big"].info)
    drafter = drafters.Function(lambda tokens, count: drafts((tokens[:2] + count) % 12), 2)
    job = next(jobs.plan(target, ["abc"], drafter=drafter, max_new_tokens=9))
    job.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(phases, "take", lambda: None)
        phases._readings.clear()
        job.clock_round()
    order = [x if isinstance(x, str) else "|" for x in phases._readings]
    phases._readings.clear()
    assert order == ["|", "draft", "|", "verify", "|", "|"]


def test_racers_stay_level(models, monkeypatch):
    order, advance = [], jobs.Job.advance
    monkeypatch.setattr(jobs.Job, "advance", lambda job, n: (order.append(job), advance(job, n)))
    pair = {name: next(jobs.plan(models["big"], ["abc"], max_new_tokens=3)) for name in "ab"}
    timing.race(pair, single_rounds=True)
    assert order == [pair["a"], pair["b"]] * 3


def made_up(seconds, *, rounds=40, matched=1, passes=(1, 1, 1, 1), draft=0.1, slots=None):
    """Batches of 100 tokens as version 1 stored them, for which plain decoding takes 100 s."""

    def turn(seconds, rounds, drafted):
        counts = {"answers": 1, "matched": matched, "tokens": 100, "logprob": 0, "cache_bytes": 0}
        return counts | {
            **dict.fromkeys(("prefill_seconds", "first_token_seconds", "compile_seconds"), 10),
            **dict.fromkeys(("rounds", "batch_rounds"), rounds),
            "decode_seconds": seconds,
            "drafted": drafted,
            "prompt_tokens": 1,
            "offered_by_depth": [100] if drafted else [],
            "accepted_by_depth": [100 - rounds] if drafted else [],
        }

    facts = {"description": "", "exact": True, "same_noise": True, "weight_bytes": 0}
    facts |= {"pass_seconds": passes, "paid_slots": slots, "draft_seconds": None}
    entries = [{"probe": {"plain": facts, "m": facts | {"draft_seconds": draft}}}]
    for each in seconds:
        turns = [{"plain": turn(100, 100, 0), "m": turn(each, rounds, 3 * rounds)}]
        entries.append({"category": "", "turns": turns})
    return Report.from_entries({"methods": ["plain", "m"]}, entries)


def test_figures_follow_from_the_entries():
    figures = made_up([60, 50, 70]).overall["m"]
    assert figures.speedup.value == pytest.approx(100 / 60)
    assert figures.speedup_with_prefill == pytest.approx(110 / 70)
    assert figures.predicted_speedup == pytest.approx(2.5 / 1.3)
    assert figures.split.rest == pytest.approx(1.5 - 1.3)
    quick = made_up([40]).overall["m"].split  # Its passes alone took longer than its round.
    assert (quick.checking, quick.drafting, quick.rest) == pytest.approx((1 / 1.3, 0.3 / 1.3, 0))


@pytest.mark.parametrize(
    ("report", "phrases"),
    [
        (made_up([55] * 3), ["faster than", "limit is the draft model", "Use m, at 1.82x"]),
        (made_up([170] * 3, passes=(1, 2, 3, 4)), ["SLOWER", "limit is verifying", "length is 0"]),
        (made_up([120] * 3), ["limit is overhead", "Use plain decoding"]),
        (made_up([125] * 3, rounds=95), ["limit is acceptance: 15 of 855"]),
        (made_up([60, 95, 130]), ["not clearly", "More prompts"]),
        (made_up([55] * 3, matched=0), ["ONLY 0 of 3", "a plug-in is at fault", "Use plain"]),
        (made_up([55] * 3, matched=0, slots=3), ["ONLY 0 of 3", "flip a near tie", "Use m"]),
    ],
)
def test_the_verdict_names_the_cause(report, phrases):
    text = " ".join(verdict(report.overall))
    assert [phrase for phrase in phrases if phrase not in text] == []


@pytest.mark.slow
def test_nothing_compiles_after_the_warm_up(models):
    costs = drafters.Costs([1.0] * 32, 0.05)
    drafter = drafters.auto(models["big"], models["small"], costs=costs)
    job = next(jobs.plan(models["big"], ["abc"], drafter=drafter, max_new_tokens=40))
    job.warm_up()
    with jax.no_tracing(True):
        assert timing.race({"auto": job}, single_rounds=True)["auto"].tokens == 40
