"""Faults in a draft's cache leave the text right, so these tests watch the acceptance."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Sampling, drafters, pytree
from specdec.decoding.statistics import Stats
from specdec.drafters import lengths
from specdec.models import TransformerConfig, random_transformer
from specdec.testing import TableModel
from tests.drafters.table import COSTS, DRAFTERS
from tests.scripts import assert_same, random_prompts, run

PROMPTS = [[3, 1, 4, 1, 5], [9], list(range(12))]
SETTINGS = [Sampling(), Sampling(temperature=1.2, top_p=0.9, repetition_penalty=1.3)]


def pooled(results):
    return Stats.pooled([result.stats for result in results])


@pytree
class Schedule(lengths.Fixed):
    """Drafts `plan[r]` tokens in round `r`."""

    plan: np.ndarray

    def init(self, batch, slots, longest):
        return jnp.zeros(batch, jnp.int32)

    def go_on(self, state, progress):
        return progress.length < self.plan[state % len(self.plan)]

    def observe(self, state, context, review):
        return state + 1


@pytest.mark.parametrize("sampling", SETTINGS)
@pytest.mark.parametrize(
    "plan", [[1], [2], [3], [4], [5], [4, 0, 0, 4], [5, 0, 0, 0, 0, 0, 0, 2]], ids=str
)
def test_the_target_as_its_own_draft_is_always_accepted(target, plan, sampling):
    drafter = drafters.DraftModel(target, 5, rule=Schedule(np.resize(plan, 8)))
    stats = pooled(run(target, PROMPTS, drafter=drafter, sampling=sampling, max_new_tokens=50))
    assert stats.accepted == stats.drafted > 20


@pytest.mark.parametrize("sampling", SETTINGS)
def test_the_cache_keeps_up_between_another_drafters_rounds(target, sampling):
    drafter = drafters.Fallback([drafters.Lookup(6, min_match=2), drafters.DraftModel(target, 3)])
    options = dict(drafter=drafter, sampling=sampling, seed=1, max_new_tokens=50)
    rounds = list(specdec.rounds(target, [1, 2, 3, 1, 2], eager=False, **options))[:-3]
    own = [step for step in rounds if len(step.guesses) == 3]
    assert 0 < len(own) < len(rounds)
    assert all(len(step.path) == 3 for step in own)


@pytest.mark.parametrize("sampling", SETTINGS)
@pytest.mark.slow
def test_a_nested_drafter_never_changes_the_draft(target, draft, sampling):
    # Three levels, with a tree at the bottom: 'target' is drafted for by a poor model's chain.
    poor = random_transformer(dataclasses.replace(target.config, layers=1), quantize="int8")
    inner = drafters.DraftModel(target, 3, drafters.DraftTree(poor, nodes=3, length=2, beam=2))
    options = dict(sampling=sampling, max_new_tokens=50)
    nested = run(target, PROMPTS, drafter=drafters.DraftModel(draft, 4, inner), **options)
    alone = run(target, PROMPTS, drafter=drafters.DraftModel(draft, 4), **options)
    assert [result.stats for result in nested] == [result.stats for result in alone]
    assert 0.3 < pooled(alone).acceptance_rate < 1


def test_a_nested_drafter_saves_the_middle_model_passes(target):
    @pytree
    class Counted(specdec.DrafterWrapper):
        def init(self, context):
            return self.drafter.init(context), 0 * context.room

        def propose(self, state, context):
            proposal, own = self.drafter.propose(state[0], context)
            return proposal, (own, state[1] + (context.room > 0))

        def observe(self, state, context, review):
            return self.drafter.observe(state[0], context, review), state[1]

    drafter = drafters.DraftModel(target, 8, Counted(drafters.DraftModel(target, 3)))
    *_, last = specdec.rounds(target, [1], eager=False, drafter=drafter, max_new_tokens=45)
    # Five rounds of eight guesses, each written in two passes of the middle model.
    assert last.state.inner[1].tolist() == [10]


@pytest.mark.parametrize("sampling", SETTINGS)
def test_a_trees_cache_stays_right(target, sampling):
    drafter = drafters.DraftTree(target, nodes=14, length=3, branching=2, beam=4)
    stats = pooled(run(target, PROMPTS, drafter=drafter, sampling=sampling, max_new_tokens=48))
    assert stats.tokens_per_round == 4


def test_second_choices_pay(target, draft):
    prompts = random_prompts(np.random.default_rng(0), 16)
    chain, tree = (
        pooled(run(target, prompts, drafter=DRAFTERS[name](target, draft), sampling=SETTINGS[1]))
        for name in ("draft", "tree")
    )
    assert tree.acceptance_by_depth[0] > chain.acceptance_by_depth[0]


@pytest.mark.parametrize("size", [24, 40])
def test_a_draft_with_another_padding_works(size):
    target = TableModel.repetitive()
    table = np.pad(target.table, ((0, 0), (0, 8), (0, 8)), constant_values=9)[:, :size, :size]
    options = dict(sampling=Sampling(temperature=0.8))
    results = run(target, [[31], [2]], drafter=drafters.DraftModel(TableModel(table)), **options)
    assert_same(results, run(target, [[31], [2]], **options))
    assert pooled(results).acceptance_rate > 0.8


def test_a_draft_with_a_shorter_context_drafts_until_it_is_full(target):
    short = random_transformer(TransformerConfig(vocab_size=32, max_context=20))
    prompts = [[1, 2, 3], [4] * 30]
    results = run(target, prompts, drafter=drafters.DraftModel(short), max_new_tokens=30)
    assert_same(results, run(target, prompts, max_new_tokens=30))
    assert results[0].stats.from_drafter == [True, True, True, True, False] * 4 + [False] * 10
    assert results[1].stats.drafted == 0


def drafted_by_round(draft, rule, tokens):
    target = TableModel.repetitive()
    options = dict(drafter=drafters.DraftModel(draft, 9, rule=rule), max_new_tokens=tokens)
    return [len(step.guesses) for step in specdec.rounds(target, [0], eager=False, **options)]


GOOD = TableModel.repetitive()
USELESS = TableModel(jnp.roll(GOOD.table, 1, -1))


def test_the_heuristic_adds_two_or_takes_one():
    assert drafted_by_round(GOOD, lengths.Heuristic(2), 60)[:6] == [2, 4, 6, 8, 9, 9]
    assert drafted_by_round(USELESS, lengths.Heuristic(4), 60)[:6] == [4, 3, 2, 1, 1, 1]


def test_drafting_stops_after_an_unsure_token():
    unsure = TableModel(GOOD.table.at[2].multiply(0.01))
    assert drafted_by_round(unsure, lengths.Confidence(0.5), 60)[:3] == [3, 5, 5]


def test_the_cost_rule_follows_the_costs_and_gives_up_on_a_useless_draft():
    assert drafted_by_round(GOOD, lengths.CostAware(COSTS), 60)[2] == 9
    dear = drafters.Costs(COSTS.widths, draft_step=0.9)
    assert sum(drafted_by_round(GOOD, lengths.CostAware(dear), 60)) == 0
    drafted = np.array(drafted_by_round(USELESS, lengths.CostAware(COSTS), 250))
    assert 0 < drafted[50:].mean() < 0.35


LONG = np.random.default_rng(0).integers(0, 32, 200).tolist()
WHOLE_ROUNDS = [True, True, True, False] * 3


@pytest.fixture(scope="module")
def roomy():
    return random_transformer(TransformerConfig(vocab_size=32, max_context=256))


def drafted(model, prompts, **settings):
    tree = drafters.DraftTree(model, 3, 3, branching=1, beam=1, **settings)
    results = specdec.generate(model, prompts, drafter=tree, max_new_tokens=13)
    assert_same(results, specdec.generate(model, prompts, max_new_tokens=13))
    return results[0].stats.from_drafter[:11]


def test_a_lone_long_prompts_end_is_read_after_the_first_token(roomy):
    assert drafted(roomy, [LONG], deferred=100) == [False, *WHOLE_ROUNDS[:10]]
    assert drafted(roomy, [LONG[:20]], deferred=100) == WHOLE_ROUNDS[:11]
    assert drafted(roomy, [LONG, LONG[::-1]], deferred=100) == WHOLE_ROUNDS[:11]


def test_a_long_backlog_is_read_in_instalments(roomy):
    # It sits out two rounds, and three instalments bring the backlog within 50 + 64 tokens.
    rule = Schedule(np.array([0, 0] + [3] * 14))
    assert drafted(roomy, [LONG], deferred=50, rule=rule) == [False] * 5 + WHOLE_ROUNDS[:6]
