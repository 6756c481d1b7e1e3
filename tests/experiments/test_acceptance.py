import numpy as np
import pytest
import scipy.stats

import specdec
from experiments.common import acceptance

P, Q = np.array([[0.5, 0.3, 0.2, 0, 0]]), np.array([[0.1, 0.6, 0, 0.3, 0]])


def test_each_rule_has_its_known_acceptance():
    assert acceptance.by_rejection(P, Q) == pytest.approx(0.4)
    assert acceptance.by_rejection(P, Q, lenience=0.5) == pytest.approx(0.7)
    assert acceptance.by_greedy_draft(P, Q) == pytest.approx(0.3)
    clocks = np.random.default_rng(0).exponential(size=(100_000, 5))
    agreed = ((P / clocks).argmax(1) == (Q / clocks).argmax(1)).mean()
    assert acceptance.by_shared_noise(P, Q) == pytest.approx(agreed, abs=0.006)


@pytest.mark.parametrize("lean", [0, 0.15])
def test_ranks_are_uniform_only_for_the_targets_own_draws(lean):
    tokens = np.random.default_rng(1).choice(3, 4000, p=[0.5 - lean, 0.3 + lean, 0.2])
    ranks = acceptance.ranks(P.repeat(4000, 0), Q.repeat(4000, 0), tokens, seed=0)
    assert (scipy.stats.kstest(ranks, "uniform").pvalue > 1e-4) == (lean == 0)


def test_distributions_line_up_with_the_answer(target):
    sampling = specdec.Sampling(temperature=1)
    answer = specdec.generate(target, [1, 2, 3], sampling=sampling, max_new_tokens=40, seed=0)
    found = acceptance.distributions(target, answer, sampling)[np.arange(40), answer.tokens]
    np.testing.assert_allclose(np.log(found), answer.logprobs, atol=1e-4)

    counts = acceptance.NGrams([answer.prompt_tokens + answer.tokens], target.vocab_size)
    assert (counts.bigram(answer)[np.arange(40), answer.tokens] > 0).all()
    assert np.exp(counts.unigram(answer)).sum(1) == pytest.approx(1)
