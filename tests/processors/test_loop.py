"""Processors inside the loop: with every drafter and verifier, and in an engine."""

import collections
import gc

import jax
import numpy as np
import pytest

import specdec
from specdec import Sampling, SpecdecError, drafters, pytree, verifiers
from specdec.decoding import compiling, loop
from specdec.ops import platforms
from specdec.processors import Choice, Grammar, LogitBias, MinTokens, Penalties, Regex
from specdec.runtime import inline
from tests.drafters.table import DRAFTERS, NEED_A_TRANSFORMER
from tests.lowering import program_arguments
from tests.processors.cases import EACH, PROMPTS, assert_obeyed, assert_plain_decodings, processed
from tests.processors.tiny import EOS, TABLE, Hopping, with_text
from tests.scripts import assert_same, run


@pytest.mark.parametrize(
    "name",
    ["lookup", *(pytest.param(x, marks=pytest.mark.slow) for x in ("draft", "eagle3", "block"))],
)
def test_tokens_are_plain_decodings(name, target):
    """tests/devices/test_processors.py has every drafter."""
    model = with_text(target) if name in NEED_A_TRANSFORMER else TABLE
    assert_plain_decodings(name, DRAFTERS[name](model, model), model, model)


@pytest.mark.slow
def test_accelerators_get_no_further_loop():
    def loops(**options):
        decoder, inputs = program_arguments(TABLE, PROMPTS, drafter=drafters.Lookup(3), **options)
        with platforms.tuned(forms="gpu"):
            text = loop.run.lower(decoder, inputs).as_text()
        return text.count("stablehlo.while")

    assert loops(processors=EACH, top_logprobs=3) == loops()


@pytest.mark.slow
@pytest.mark.parametrize("verifier", [verifiers.Rejection(), verifiers.Threshold(0.0)], ids=repr)
def test_bans_hold_under_other_verifiers(verifier):
    drafter = drafters.DraftTree(TABLE) if verifier.exact else drafters.Lookup()
    for seed in range(5):
        options = dict(sampling=Sampling(1.5), seed=seed, verifier=verifier)
        assert_obeyed(processed(TABLE, drafter=drafter, **options))


def test_bias_penalties_and_minimum_follow_their_definitions():
    result, text = processed(TABLE)[2], list(PROMPTS[2])
    counts = collections.Counter()
    for token, top in zip(result.tokens, result.top_logprobs, strict=True):
        raw = np.asarray(TABLE.table[(len(text) - 1) % 6, text[-1]], np.float64)
        logits = raw - [(counts[t] > 0) + 0.7 * counts[t] for t in range(32)]
        logits[3], logits[EOS] = -np.inf, logits[EOS] + 5 if counts.total() >= 9 else -np.inf
        assert token == logits.argmax()
        # What is reported comes before all processors.
        best = np.argsort(-raw)[:3]
        assert [each for each, _ in top] == best.tolist()
        logprobs = raw[best] - np.log(np.exp(raw).sum())
        np.testing.assert_allclose([each for _, each in top], logprobs, atol=1e-5)
        counts[token] += 1
        text.append(token)
    assert result.finish_reason == "eos"


@pytest.mark.slow
def test_forced_text_takes_no_pass_of_its_own():
    @pytree
    class Skipping(type(TABLE)):
        skips_dead_tokens = True

    model = Skipping(TABLE.table, TABLE.info)
    results, slow = processed(model), processed(TABLE)
    assert_same(results, slow, native=False)  # Only one of them has the kernels' normalizer.
    assert_same(results, processed(model, speculate=False))
    assert slow[0].stats.rounds == len(slow[0].tokens)
    assert results[0].stats.rounds < 0.7 * len(slow[0].tokens)
    assert [result.stats.drafted for result in results[1:3]] == [0, 0]


def test_a_constraint_wins_over_bans_and_ends_a_text_that_is_complete():
    banned = LogitBias(dict.fromkeys(range(EOS), -np.inf))
    results = processed(TABLE, [[Choice(["cat"]), banned, MinTokens(20)], *EACH[1:]])
    assert (results[0].text, results[0].finish_reason) == ("cat", "eos")


def test_without_processors_the_program_has_none_of_their_parts():
    def program(**options):
        decoder, inputs = program_arguments(TABLE, PROMPTS, **options)
        return loop.run.lower(decoder, inputs).as_text()

    decoder, inputs = program_arguments(TABLE, PROMPTS)
    bare = loop.run.lower(decoder, inputs).as_text()
    assert program() == program(processors=[], top_logprobs=0) == bare
    assert program(processors=[MinTokens(1)]) != bare
    assert "specdec_host" not in bare
    assert "specdec_host" in program(processors=[Regex("a")])


def test_a_dead_end_fails_its_own_request_alone():
    with pytest.raises(SpecdecError, match=r"after 1 tokens.*cannot spell") as caught:
        processed(TABLE, [[Regex("az")], *EACH[1:]])
    assert_same(caught.value.results[1:], processed(TABLE)[1:])


@pytest.mark.slow
@pytest.mark.parametrize("forms", ["cpu", "gpu"])
def test_decode_keeps_its_constraints_under_jit(forms):
    """With an accelerator's forms, the masks come through JAX's own callback."""
    nested = Grammar('start: "[" start "]" | "[" "cat" "]"')

    @jax.jit
    def continued(prompts):
        options = dict(drafter=drafters.Lookup(3, 2), eos_ids=[EOS], max_new_tokens=12)
        return specdec.decode(TABLE, prompts, processors=[[nested], [Regex("ab?c")]], **options)

    for prompts in ([[4], [9]], [[1], [2]]):
        with platforms.tuned(forms=forms):
            decoded = continued(np.array(prompts))
        gc.collect()
        plain = run(TABLE, prompts, processors=[[nested], [Regex("ab?c")]], max_new_tokens=12)
        for row, result in enumerate(plain):
            assert decoded.tokens[row, : decoded.lengths[row]].tolist() == result.tokens
        assert plain[1].text in ("ac", "abc")


@pytest.mark.slow
def test_a_constraint_holds_after_a_preemption():
    options = dict(processors=EACH[0], max_new_tokens=50)
    (sequence,), scheduler = inline.schedule(TABLE, PROMPTS[:1], **options)
    while scheduler.is_busy:
        scheduler.step(rounds=3)
        if not sequence.has_ended:
            scheduler.remove(sequence)
            scheduler.add(sequence)
    assert sequence.tokens == processed(TABLE)[0].tokens


@pytest.mark.slow
def test_decode_takes_processors_with_traced_settings():
    @jax.jit
    def continued(hop):
        return specdec.decode(TABLE, [[4], [9]], max_new_tokens=6, processors=[[Hopping(hop)], []])

    tokens = continued(3).tokens[:, :6].tolist()
    assert tokens == [Hopping(3).expected([4], 6), [1, 2, 3, 4, 5, 0]]


@pytest.mark.slow
def test_an_engine_mixes_requests_and_compiles_nothing_for_new_settings(monkeypatch):
    monkeypatch.setattr(compiling, "make_room", lambda: None)
    compiled = []
    with specdec.Engine(TABLE, batch_size=2, capacity=64) as engine:
        engine.warm_up()
        wishes = [EACH[0], [], EACH[2], EACH[3], [], [Choice(["cat", "ab"])], [LogitBias({9: 7})]]
        options = [
            dict(processors=x, seed=i, sampling=Sampling(i % 2), top_logprobs=i % 3)
            | {"max_new_tokens": 60 - 7 * i}
            for i, x in enumerate([*wishes, [Hopping()], EACH[0]])
        ]

        def note(event, *_, **__):
            compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            requests = [engine.submit([1, 2], **each) for each in options[:-2]]
            results = [request.result(120) for request in requests]
            for count in (1, 2):
                for wish in ({"prediction": results[1].tokens}, {"speculate": False}):
                    handles = [engine.submit([1, 2], **options[1], **wish) for _ in range(count)]
                    for result in (handle.result(120) for handle in handles):
                        assert result.tokens == results[1].tokens
                        assert (result.stats.accepted > 0) == ("prediction" in wish)
            assert compiled == []
            requests += [engine.submit([1, 2], **each) for each in options[-2:]]
            results += [request.result(120) for request in requests[-2:]]
            assert compiled  # A class of the user's own does.
        finally:
            jax.monitoring.unregister_event_duration_listener(note)
    for request, result, each in zip(requests, results, options, strict=True):
        # Beside the rows of `EACH`, it runs in the program that the other tests have compiled.
        each |= {
            name: [each[name], *rest]
            for name, rest in dict(
                processors=[EACH[1], EACH[2], EACH[3]], top_logprobs=[1] * 3
            ).items()
        }
        alone = run(TABLE, [[1, 2]] * 4, **each)[0]
        assert (result.tokens, result.top_logprobs) == (alone.tokens, alone.top_logprobs)
        tops = [piece.top_logprobs for piece in request]
        assert tops == (result.top_logprobs or [None] * len(result.tokens))


@pytree
class WrongShape(specdec.Processor):
    def apply(self, state, logits):
        return logits[:3]


@pytree
class Growing(Hopping):
    def advance(self, state, token):
        return token


@pytree
class Named(Hopping):
    name: str = "mine"


class NoPytree(specdec.Processor):
    def apply(self, state, logits):
        return logits


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"processors": MinTokens(1)}, "must be a list"),
        ({"processors": [MinTokens]}, "the class MinTokens"),
        ({"processors": [[], []]}, "2 lists of processors for 1"),
        ({"processors": [LogitBias({32: 1})]}, "from 0 to 31"),
        ({"processors": [LogitBias(dict.fromkeys(range(32), -np.inf))]}, "every token"),
        ({"processors": [Regex("a"), Choice(["b"])]}, "at most one"),
        ({"processors": [Regex("a")], "eos_ids": []}, "needs an EOS"),
        ({"processors": [Regex("z")]}, "cannot spell"),
        ({"processors": [WrongShape()]}, "one row of logits"),
        ({"processors": [Growing()]}, "must keep the structure"),
        ({"processors": [Named()]}, "specdec.static"),
        ({"processors": [NoPytree()]}, "no pytree"),
        ({"top_logprobs": 33}, "top_logprobs must be from 0 to 32"),
    ],
)
def test_bad_requests_are_refused(options, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        specdec.generate(TABLE, [1], **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: LogitBias([1]),
        lambda: LogitBias({"a": 1}),
        lambda: LogitBias({1: float("nan")}),
        lambda: Penalties(presence="1"),
        lambda: MinTokens(-1),
        lambda: Choice("ab"),
        lambda: Regex("a)("),
        lambda: Grammar("start: missing"),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(SpecdecError):
        make()


def test_score_gives_what_generate_reports():
    plain, other = processed(TABLE, [[], *EACH[1:]], max_new_tokens=40)[::3]
    for result in (plain, other):
        score = specdec.score(TABLE, result.prompt_tokens, result.tokens, top_logprobs=3)
        assert (score.logprobs, score.top_logprobs) == (result.logprobs, result.top_logprobs)
        assert score.is_greedy == (result is plain)
    score = specdec.score(TABLE, "cat", " ab", top_logprobs=1)
    assert TABLE.info.tokenizer.decode(score.tokens) == " ab"
    assert score.total == sum(score.logprobs) < 0
    # Together they would be one token.
    assert len(specdec.score(TABLE, "a", "b", top_logprobs=1).tokens) == 1
    assert specdec.score(TABLE, [1], [], top_logprobs=1).logprobs == []


@pytest.mark.parametrize(
    ("continuation", "complaint"),
    [([1] * 64, "room for 63"), ([32], "from 0 to 31"), (None, "a string or"), ("a", "tokenizer")],
)
def test_score_refuses_bad_continuations(continuation, complaint, target):
    with pytest.raises(SpecdecError, match=complaint):
        specdec.score(target, [1], continuation)
