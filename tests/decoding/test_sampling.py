import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import specdec
from specdec import Sampling, SpecdecError
from specdec.contracts import History, Noise
from specdec.ops.reductions import first_argmax, log_normalizer, top_k
from specdec.testing import TableModel

pytestmark = pytest.mark.optimized


@jax.jit
def probabilities(sampling, logits, seen):
    history = History(seen[None], jnp.array([2]))
    penalized = sampling.penalized(logits[None], history, seen[None, 3:])
    return jnp.exp(sampling.log_probs(penalized))[0]


def by_sorting(sampling, logits, used):
    logits = logits.astype(np.float64)
    penalty = sampling.repetition_penalty
    logits[used] = np.where(logits[used] > 0, logits[used] / penalty, logits[used] * penalty)
    order = np.argsort(-logits)
    p = scipy.special.softmax(logits[order][: sampling.top_k or None] / sampling.temperature)
    p = p[(np.cumsum(p) - p < sampling.top_p) | (sampling.top_p == 1)]
    p = p[p >= sampling.min_p * p[0]]
    result = np.zeros_like(logits)
    result[order[: len(p)]] = p / p.sum()
    return result


@pytest.mark.parametrize("seed", range(40))
def test_filters_agree_with_sorting(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, 777).astype(np.float32)
    sampling = Sampling(
        temperature=rng.uniform(0.2, 3),
        top_k=rng.choice([0, 1, 7, 300, 5000]),
        top_p=rng.choice([1, 0.97, 0.5, 1e-6]),
        min_p=rng.choice([0, 0.02, 1]),
        repetition_penalty=rng.choice([1, 0.7, 2]),
    )
    # The third id lies beyond the history's length, and the last is the path's padding.
    seen = np.append(np.argsort(-logits)[[0, 770, 1, 2]], -1)
    expected = by_sorting(sampling, logits, seen[[0, 1, 3]])
    np.testing.assert_allclose(probabilities(sampling, logits, seen), expected, atol=2e-6)


def test_settings_by_row_give_each_row_the_bits_of_its_own_settings():
    @jax.jit
    def processed(sampling, logits):
        history = History(jnp.zeros((len(logits), 2), jnp.int32) + 3, jnp.full(len(logits), 2))
        penalized = sampling.penalized(logits, history, history.tokens[:, :0])
        noise = Noise.from_seeds(history.length)
        return sampling.log_probs(penalized), sampling.perturbed(penalized, noise, history.length)

    each = [Sampling(), Sampling(0.7, top_k=5), Sampling(2, top_p=0.6), Sampling(1, 0, 1, 0.1, 3)]
    logits = np.random.default_rng(0).normal(0, 9, (4, 777)).astype(np.float32)
    together = processed(jax.tree.map(lambda *values: np.array(values), *each), logits)
    for row, sampling in enumerate(each):
        for mixed, alone in zip(together, processed(sampling, logits[row, None]), strict=True):
            assert mixed[row].tolist() == alone[0].tolist()


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(temperature=1e-38), [0, 1, 0, 0]),
        (Sampling(temperature=1e-20), [0, 0.5, 0.5, 0]),
        (Sampling(temperature=1, top_k=1), [0, 0.5, 0.5, 0]),
    ],
)
def test_ties_and_degenerate_logits(sampling, expected):
    logits = np.array([np.nan, 2, 2, -np.inf], np.float32)
    np.testing.assert_allclose(probabilities(sampling, logits, np.zeros(5, int)), expected)


def test_a_token_is_the_argmax_of_log_p_plus_the_positions_gumbel_noise():
    logits = np.random.default_rng(0).normal(size=50).astype(np.float32)
    options = dict(sampling=Sampling(temperature=0.7), seed=11, max_new_tokens=30)
    result = specdec.generate(TableModel(logits[None, None]), [1, 2, 3], **options)
    keys = [jax.random.fold_in(jax.random.key(11), position) for position in range(3, 33)]
    assert result.tokens == [np.argmax(logits / 0.7 + jax.random.gumbel(k, (50,))) for k in keys]


def test_noise_does_not_depend_on_the_vocabularys_padding():
    noise, position = Noise.from_seeds(jnp.arange(2)), jnp.array([4, 9])
    with jax.threefry_partitionable(False):
        assert (noise.gumbel(position, 112)[:, :101] == noise.gumbel(position, 101)).all()


def test_a_row_is_reduced_to_the_same_bits_alone_and_in_a_block():
    logits = np.random.default_rng(0).normal(0, 4, (5, 49152)).astype(np.float32)
    normalizer = jax.jit(log_normalizer)
    assert [normalizer(row[None])[0] for row in logits] == list(normalizer(logits))
    assert (first_argmax(logits) == logits.argmax(1)).all()


def test_bfloat16_logits_are_sampled_in_float32():
    @specdec.pytree
    class Halved(TableModel):
        def extend(self, cache, nodes, taps=()):
            scores, cache = super().extend(cache, nodes)
            return specdec.Scores(scores.logits.astype(jnp.bfloat16)), cache

    logits = jnp.linspace(5, 5.3, 1000).astype(jnp.bfloat16).astype(jnp.float32)
    prompts, sampling = np.zeros((100, 1), int), Sampling(temperature=1)
    drawn = specdec.decode(
        Halved(logits[None, None]), prompts, max_new_tokens=600, sampling=sampling
    )
    counts = np.bincount(np.ravel(drawn.tokens[:, :600]) // 100)
    expected = scipy.special.softmax(np.float64(logits)).reshape(10, -1).sum(1) * counts.sum()
    assert scipy.stats.chisquare(counts, expected).pvalue > 1e-6
    assert scipy.stats.chisquare(counts).pvalue < 1e-6


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"temperature": 10**400},
        {"top_k": -1},
        {"top_k": 2.5},
        {"top_p": 0},
        {"top_p": 1.5},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"repetition_penalty": float("inf")},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(SpecdecError, match=next(iter(settings))):
        Sampling(**settings)


def test_the_cpu_top_k_equals_the_general_one_with_ties_and_a_ragged_end():
    values = np.random.default_rng(0).integers(0, 300, (3, 1100)).astype(np.float32)
    values[1, 5:] = -np.inf
    values[2, -1] = 1000
    np.testing.assert_array_equal(
        jax.jit(top_k, static_argnums=1)(values, 8), jax.lax.top_k(values, 8)
    )
