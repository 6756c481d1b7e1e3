import pytest

import specdec
from specdec import drafters
from specdec.analysis import Space, estimate
from specdec.analysis.tuner import traces
from specdec.analysis.tuner.search import evolve
from specdec.analysis.tuner.simulation import Candidate, Prices, Simulator
from specdec.decoding.statistics import Stats

PROMPTS = ["abc", "lkj", "ffa", "dd"]
SAMPLED = specdec.Sampling(temperature=1.0, top_p=0.95, repetition_penalty=1.2)
FREE = Prices([1.0] * 16, {"small": [0.0], "middle": [0.0]})


def run(models, drafter):
    options = {"sampling": SAMPLED, "max_new_tokens": 64, "seed": 0, "batch_size": 1}
    return specdec.generate(models["big"], PROMPTS, drafter=drafter, **options)


@pytest.fixture(scope="module")
def recorded(models):
    drafts = {name: models[name] for name in ("middle", "small")}
    return [[traces.record(models["big"], drafts, a, SAMPLED, 64)] for a in run(models, None)]


@pytest.mark.parametrize(
    ("candidate", "build", "tolerance"),
    [
        (Candidate(("small",), (3,)), lambda m: drafters.DraftModel(m["small"], length=3), 1e-9),
        (
            Candidate(("middle",), (6,), confidence=0.7),
            lambda m: drafters.DraftModel(
                m["middle"], length=6, rule=drafters.lengths.Confidence(0.7)
            ),
            1e-9,
        ),
        (Candidate(lengths=(7,)), lambda m: drafters.Lookup(length=7), 1e-9),
        (
            Candidate(("small",), (4,), nodes=7),
            lambda m: drafters.DraftTree(m["small"], length=4, nodes=7),
            0.07,
        ),
    ],
)
@pytest.mark.slow
def test_simulated_rounds_are_the_real_ones(models, recorded, candidate, build, tolerance):
    real = Stats.pooled([result.stats for result in run(models, build(models))])
    simulated = Simulator(recorded, FREE).predict(candidate)
    assert real.accepted > 10
    assert simulated.tokens_per_round == pytest.approx(real.tokens_per_round, rel=tolerance)


def trace_of(truth, **guesses):
    drafts = {
        name: traces.Choices([[token] for token in tokens], [[1.0]] * len(tokens))
        for name, tokens in guesses.items()
    }
    return traces.Trace(truth, len(truth), drafts, [[]] * len(truth))


def test_a_chain_pays_for_each_level():
    trace = trace_of([1] * 7, middle=[1] * 7, small=[1] * 7)
    prices = Prices([1 + n / 10 for n in range(7)], {"middle": [0.2, 0.2, 0.3], "small": [0.05]})
    prediction = Simulator([[trace]], prices).predict(Candidate(("middle", "small"), (6, 2)))
    assert prediction.speedup.value == pytest.approx(7 / (1.6 + 2 * (0.3 + 2 * 0.05)))


def test_a_batch_waits_for_its_slowest_row():
    rows = [trace_of([1] * 8, small=[guess] * 8) for guess in (1, 2)]
    candidate = Candidate(("small",), (3,))
    assert Simulator([rows[:1]], FREE).predict(candidate).speedup.value == 4
    assert Simulator([rows], FREE).predict(candidate).speedup.value == 1


def test_estimate_counts_what_a_run_would(models):
    found = estimate(models["big"], models["small"], ["abc"], sampling=SAMPLED)
    real = run(models, drafters.DraftModel(models["small"], length=3))[0].stats
    assert found.predictions[3].tokens_per_round == real.tokens_per_round
    assert found.predictions[0].speedup.value == 1
    assert 0.3 < found.acceptance < 0.9
    assert f"{found.acceptance:.0%}" in str(found)


def test_the_search_finds_the_best_of_a_space_from_a_fraction_of_it():
    def score(candidate):
        lengths = (*candidate.lengths, 0, 0)
        miss = abs(lengths[0] - 8) + abs(lengths[1] - 3) + abs((candidate.confidence or 0) - 0.5)
        return 100 - miss + (candidate.drafts == (("a", "int8"), ("b", "int4"))) + candidate.lookup

    space = Space(("a", "b"))
    everything, scores = list(space), evolve(space, score, 600)
    assert len(scores) == 600 < len(everything) / 10
    assert max(scores, key=score) == max(everything, key=score)
