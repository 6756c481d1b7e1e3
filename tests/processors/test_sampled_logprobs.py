"""The log-probabilities under the distribution that tokens are drawn from."""

import collections
import pickle

import jax
import numpy as np
import pytest
from scipy import special, stats

import specdec
from specdec import Sampling, drafters, processors, verifiers
from tests.processors.tiny import EOS, SCHEMA, Table, with_text

MODEL = with_text(Table(np.random.default_rng(0).normal(0, 2, (5, 32, 32)).astype(np.float32)))
DRAFT = jax.tree.map(lambda x: 0.7 * x, MODEL)
PROMPT = [3, 4, 5]
SETTINGS = [
    Sampling(),
    Sampling(0.7),
    Sampling(1.5, top_k=5),
    Sampling(1.0, top_p=0.8),
    Sampling(2.0, min_p=0.2, repetition_penalty=3),
]
PENALTIES = [processors.Penalties(1.0, 0.5), processors.MinTokens(40)]


def expected(result, sampling):
    """In NumPy, from all of the raw log-probabilities. It knows no repetition penalty."""
    for token, top in zip(result.tokens, result.top_logprobs, strict=True):
        ids, logs = map(np.array, zip(*top, strict=True))
        logs = special.log_softmax(logs[: sampling.top_k or None] / (sampling.temperature or 1e-9))
        logs = logs[np.cumsum(np.exp(logs)) - np.exp(logs) < sampling.top_p + 1e-9]
        yield special.log_softmax(logs)[ids.tolist().index(token)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drafter": drafters.DraftTree(DRAFT, nodes=5, length=3)},
        {"drafter": drafters.DraftModel(DRAFT, length=3), "verifier": verifiers.Rejection()},
    ],
    ids=["plain", "tree", "rejection"],
)
def test_results_and_scores_agree_with_each_other_and_with_numpy(options):
    own = [None] * 4 + [PENALTIES]
    given = dict(sampling=SETTINGS, processors=own, max_new_tokens=50, top_logprobs=32, seed=1)
    results = specdec.generate(MODEL, [PROMPT] * 5, eos_ids=(), **given, **options)
    assert bool(options) == all(x.stats.accepted for x in results)
    for result, sampling, extra in zip(results, SETTINGS, own, strict=True):
        score = specdec.score(
            MODEL, PROMPT, result.tokens, sampling=sampling, processors=extra, eos_ids=()
        )
        assert score.sampled_logprobs == result.sampled_logprobs != result.logprobs
        if not extra:
            np.testing.assert_allclose(
                score.sampled_logprobs, [*expected(result, sampling)], atol=1e-5
            )


@pytest.mark.slow
def test_they_are_the_frequencies_of_whole_answers():
    options = dict(sampling=Sampling(1.3, top_k=3, repetition_penalty=2), processors=PENALTIES)
    decoded = specdec.decode(
        MODEL, [PROMPT] * 2000, max_new_tokens=2, drafter=drafters.DraftModel(DRAFT), **options
    )
    texts = [*map(tuple, np.asarray(decoded.tokens)[:, :2].tolist())]
    chances = dict(zip(texts, np.exp(np.asarray(decoded.sampled_logprobs).sum(1)), strict=True))
    counts, total = collections.Counter(texts), sum(chances.values())
    assert len(chances) == 9 and total == pytest.approx(1, abs=1e-5)
    wanted = [2000 * np.float64(chances[text] / total) for text in counts]
    assert stats.chisquare([*counts.values()], wanted, sum_check=False).pvalue > 1e-3


@pytest.mark.slow
def test_a_constraint_counts_and_a_token_that_is_never_drawn_has_no_chance():
    options = dict(sampling=Sampling(1.0), processors=[processors.JsonSchema(SCHEMA)])
    result = specdec.generate(MODEL, PROMPT, max_new_tokens=80, seed=0, **options)
    assert result.tokens[-1] == EOS and sum(result.sampled_logprobs) > sum(result.logprobs) + 20
    score = specdec.score(MODEL, PROMPT, result.tokens, **options)
    assert score.sampled_logprobs == result.sampled_logprobs
    assert specdec.score(MODEL, PROMPT, [EOS], **options).sampled_logprobs == [-np.inf]
    assert specdec.score(MODEL, PROMPT, result.tokens).sampled_logprobs is None


def test_a_lossy_verifier_has_none_and_an_older_pickle_opens():
    result = specdec.generate(MODEL, PROMPT, max_new_tokens=2, verifier=verifiers.Threshold())
    assert result.sampled_logprobs is None and "sampled_logprobs" not in result.to_dict()
    with open("tests/released/files/result.pickle", "rb") as file:
        assert pickle.load(file).sampled_logprobs is None
