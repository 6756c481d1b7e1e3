"""Speculation must not change the output."""

import dataclasses

import numpy as np
import pytest

import specdec
from specdec import Sampling, drafters
from specdec.models import TransformerConfig, random_transformer
from specdec.testing import TableModel
from tests.scripts import Oracle, Trees, assert_same, random_prompts, random_sampling, run

PROMPT = [3, 1, 4, 1, 5]
WARM = Sampling(temperature=1.5)


@pytest.mark.parametrize("error_rate", [0, 0.3, 1], ids=["right", "random", "wrong"])
@pytest.mark.parametrize("seed", range(25))
def test_any_tree_gives_plain_tokens(target, seed, error_rate):
    rng = np.random.default_rng(seed)
    prompts = random_prompts(rng)
    options = dict(
        sampling=random_sampling(rng),
        seed=seed,
        max_new_tokens=int(rng.integers(10, 40)),
        eos_ids=rng.integers(0, 32, seed % 2).tolist(),
    )
    plain = run(target, prompts, **options)
    results = run(target, prompts, drafter=Trees.random(plain, rng, error_rate), **options)
    assert_same(results, plain)
    assert (sum(result.stats.accepted for result in results) > 0) == (error_rate < 1)


def test_a_prompt_does_not_depend_on_its_batch(target):
    others = random_prompts(np.random.default_rng(0), 3)
    alone = specdec.generate(target, PROMPT, sampling=WARM, seed=7, max_new_tokens=20)
    first = run(target, [PROMPT, *others], sampling=WARM, seed=[7, 1, 2, 3])[0]
    last = run(target, [*others, PROMPT], sampling=WARM, seed=[1, 2, 3, 7])[3]
    assert_same([first, last], [alone, alone])


def test_one_seed_makes_repeats_independent_and_each_reproducible(target):
    results = run(target, [PROMPT] * 6, sampling=WARM, seed=2**40 + 5)
    assert len({tuple(result.tokens) for result in results}) == 6
    assert results[0].seed == 2**40 + 5
    assert run(target, PROMPT, sampling=WARM, seed=results[5].seed).tokens == results[5].tokens
    assert run(target, PROMPT, sampling=WARM, seed=5).tokens != results[0].tokens


def test_a_fresh_seed_is_reported(target):
    first, second = (run(target, PROMPT, sampling=WARM, seed=None) for _ in range(2))
    assert first.seed != second.seed
    assert run(target, PROMPT, sampling=WARM, seed=first.seed).tokens == first.tokens


def test_an_eos_inside_a_block_ends_output_and_counters(target):
    plain = run(target, PROMPT, sampling=WARM)
    for eos in plain.tokens[:10]:
        result = run(target, PROMPT, sampling=WARM, drafter=Oracle.of(plain), eos_ids=[eos])
        length = plain.tokens.index(eos) + 1
        assert (result.tokens, result.finish_reason) == (plain.tokens[:length], "eos")
        assert len(result.logprobs) == length
        assert result.stats.rounds == -(-length // 5)
        assert result.stats.accepted == length - length // 5


def test_an_eos_in_the_prompt_or_a_rejected_draft_stops_nothing(target):
    plain = run(target, PROMPT, max_new_tokens=6)
    rejected = {(token + 1) % 32 for token in plain.tokens} - set(plain.tokens)
    unsaid = set(PROMPT) - set(plain.tokens)
    assert rejected and unsaid
    eos_ids = [min(rejected), min(unsaid)]
    wrong = Oracle.of(plain, wrong=range(8))
    assert_same([run(target, PROMPT, drafter=wrong, eos_ids=eos_ids, max_new_tokens=6)], [plain])


@pytest.mark.parametrize("limit", range(12))
def test_the_limit_is_met_exactly(target, limit):
    prompt = [5, 6, 7, 5, 6, 7, 5, 6]
    plain = run(target, prompt)
    for drafter in (drafters.Lookup(), Oracle.of(plain)):
        result = run(target, prompt, drafter=drafter, max_new_tokens=limit)
        assert (result.tokens, result.finish_reason) == (plain.tokens[:limit], "length")


@pytest.mark.parametrize(
    ("size", "wanted", "got", "reason"), [(59, 5, 5, "length"), (62, 10, 2, "context")]
)
def test_a_draft_may_overhang_the_context(target, size, wanted, got, reason):
    prompt = [i * 7 % 32 for i in range(size)]
    plain = run(target, prompt, max_new_tokens=wanted)
    assert (len(plain.tokens), plain.finish_reason) == (got, reason)
    assert_same([run(target, prompt, drafter=Oracle.of(plain, 8), max_new_tokens=wanted)], [plain])


@pytest.mark.parametrize("wrong_at", range(4))
def test_exactly_the_tokens_before_the_first_error_are_accepted(target, wrong_at):
    plain = run(target, PROMPT, max_new_tokens=12)
    result = run(target, PROMPT, drafter=Oracle.of(plain, wrong=[wrong_at]), max_new_tokens=12)
    assert result.tokens == plain.tokens
    assert result.stats.acceptance_length == result.stats.tokens_per_round == wrong_at + 1
    assert result.stats.acceptance_by_depth == [1.0] * wrong_at + [0.0]


def test_counts_of_an_oracle_and_of_plain_decoding(target):
    prompts = [PROMPT, [1] * 54]
    plain = run(target, prompts)
    full, short = (result.stats for result in run(target, prompts, drafter=Oracle.of(plain)))
    assert (full.rounds, full.drafted, full.accepted, full.tokens_per_round) == (4, 16, 16, 5.0)
    assert full.from_drafter == [True, True, True, True, False] * 4
    assert (short.rounds, short.drafted) == (2, 8)
    assert (plain[0].stats.rounds, plain[0].stats.acceptance_rate) == (20, None)


def test_the_deepest_path_wins_and_score_only_nodes_never_do(target):
    plain = run(target, PROMPT, max_new_tokens=8)
    # Two equal children of the root. Only the second has descendants, and its last is barred.
    parents, barred = [-1, -1, 1, 2, 3, -1, -1, -1, -1], np.arange(9) == 4
    result = run(target, PROMPT, drafter=Trees.of(plain, parents, 0, barred, 5), max_new_tokens=8)
    assert result.tokens == plain.tokens
    assert (result.stats.tokens_per_round, result.stats.drafted) == (4.0, 8)


@pytest.mark.parametrize("favourite", [0, 31])
def test_padding_is_never_accepted_or_counted(favourite):
    model = TableModel(np.eye(32, dtype=np.float32)[None, [favourite]])
    prompts = [PROMPT] * 3
    plain = run(model, prompts, max_new_tokens=15)
    results = run(model, prompts, drafter=Oracle.of(plain, [4, 2, 0, 0]), max_new_tokens=15)
    assert [result.tokens for result in results] == [[favourite] * 15] * 3
    assert [(r.stats.rounds, r.stats.drafted) for r in results] == [(3, 12), (5, 10), (15, 0)]


def test_the_penalty_sees_each_nodes_own_path():
    logits = np.ones((1, 1, 32), np.float32)
    logits[..., 7], logits[..., 8] = 1.4, 1.2
    sevens = Oracle(np.full((4, 300), 7), np.zeros(8, np.int32), np.full(4, 4, np.int32))
    options = dict(sampling=Sampling(repetition_penalty=1.5), max_new_tokens=5)
    assert run(TableModel(logits), [1], drafter=sevens, **options).tokens == [7, 8, 0, 2, 3]


def test_nan_from_the_target_is_reported():
    table = np.eye(32, dtype=np.float32)[None, [3]]
    table[0, 0, 9] = np.nan
    with pytest.raises(specdec.SpecdecError, match=r"NaN.*token 1"):
        run(TableModel(table), PROMPT)


def test_logprobs_are_the_targets_before_temperature_and_filters():
    probabilities = np.arange(1, 33) / 528
    model = TableModel(np.log(probabilities, dtype=np.float32)[None, None] + 3)
    result = run(model, PROMPT, sampling=Sampling(temperature=3, top_k=4))
    np.testing.assert_allclose(result.logprobs, np.log(probabilities[result.tokens]), atol=1e-5)


def test_a_prompt_of_several_chunks_continues_like_its_own_output():
    model = random_transformer(TransformerConfig(vocab_size=32, max_context=320))
    options = dict(sampling=WARM, seed=[1, 1])
    whole = specdec.generate(model, [PROMPT] * 2, max_new_tokens=310, **options)[0].tokens
    cuts = [124, 290]
    rests = specdec.generate(
        model, [PROMPT + whole[:n] for n in cuts], max_new_tokens=20, **options
    )
    assert [rest.tokens for rest in rests] == [whole[n : n + 20] for n in cuts]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_xla_path_differs_from_plain_only_at_near_ties(dtype):
    config = TransformerConfig(vocab_size=32, max_context=64)
    model = random_transformer(config, native=False, dtype=dtype)
    rng = np.random.default_rng(0)
    for _ in range(25):
        prompts = random_prompts(rng)
        plain = run(model, prompts)
        results = run(model, prompts, drafter=Trees.random(plain, rng, 0.2))
        for own, other in zip(results, plain, strict=True):
            if own.tokens != other.tokens:
                at = np.flatnonzero(np.array(own.tokens) != other.tokens)[0]
                margin = abs(own.logprobs[at] - other.logprobs[at])
                assert dtype == "bfloat16" and margin < 0.15, f"token {at}, margin {margin}"


def test_a_lossy_model_is_reported(target):
    @specdec.pytree
    class Approximate(TableModel):
        exact = False

    model = Approximate(**dataclasses.asdict(TableModel.repetitive()))
    assert not run(model, PROMPT).exact
    assert run(target, PROMPT).exact
