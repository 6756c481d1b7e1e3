"""The drafters that run no model, and the combinators."""

import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Proposal, Sampling, drafters, pytree
from specdec.contracts import History
from specdec.drafters.adaptive.gating import Gated
from specdec.drafters.adaptive.pass_times import fit_roofline, roofline_curve
from specdec.drafters.lookup import match_lengths
from specdec.models import random_transformer
from specdec.testing import TableModel
from tests.drafters.table import COSTS
from tests.scripts import assert_same, run

TOY = TableModel.repetitive()
SUCCESSOR = TableModel(8 * np.roll(np.eye(32, dtype=np.float32), 1, 1)[None])


def first_round(drafter, prompt, model=TOY):
    return next(specdec.rounds(model, prompt, eager=False, drafter=drafter))


def test_match_lengths_agree_with_brute_force():
    text = np.random.default_rng(0).integers(0, 2, 60).tolist()
    found = match_lengths(History(jnp.array([text + [1] * 4]), jnp.array([60])))[0]
    expected = [
        max(n for n in range(min(end, 24) + 1) if text[end - n : end] == text[60 - n :])
        for end in range(60)
    ]
    assert found.tolist() == expected + [0] * 4


@pytest.mark.parametrize(
    ("prompt", "guesses"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 2, 7, 1, 2], [3, 4, 5, 7, 1, 2]),
        ([2, 3, 9, 2, 7, 8, 2], [7, 8, 2, 3, 9, 2]),
        ([5, 6, 5], [6, 5, 6]),
        ([1, 2, 3], []),
        ([0], []),
    ],
    ids=["longest first", "latest first", "repeats", "no match", "one token"],
)
def test_lookup_copies_what_followed(prompt, guesses):
    assert first_round(drafters.Lookup(3, matches=2), prompt).guesses == guesses


def test_jacobi_records_a_trajectory_of_fixed_point_iterations(target):
    drafter = drafters.Jacobi(6, sliding=False, record=True)
    result = run(target, [1, 2, 3], drafter=drafter, max_new_tokens=18)
    report, rounds = result.stats.drafter, result.stats.rounds
    states, starts = report["trajectory"][:rounds], report["starts"][:rounds]
    assert sorted(set(starts)) == [0, 6, 12]
    assert (report["starts"][rounds:] == -1).all()
    assert report["fast_forwarded"] == result.stats.accepted
    for index in np.flatnonzero(starts[:-1] == starts[1:]):
        before = result.prompt_tokens + result.tokens[: starts[index]]
        contexts = [before + states[index, :size].tolist() for size in range(6)]
        predicted = [step.tokens[0] for step in run(target, contexts, max_new_tokens=1)]
        assert states[index + 1].tolist() == predicted


def test_jacobi_counts_a_token_that_stays_right_behind_a_wrong_one():
    # Positions 2 and 3 continue from their left neighbour; all others are fixed in advance.
    table = np.zeros((8, 32, 32), np.float32)
    table[np.arange(8), :, 20 + np.arange(8)] = 8
    table[[1, 2]] = SUCCESSOR.table
    result = run(TableModel(table), [0], drafter=drafters.Jacobi(8), max_new_tokens=8)
    assert result.stats.from_drafter == [False, False, False, True, True, True, True, True]
    assert result.stats.drafter["fast_forwarded"] == 5
    assert result.stats.drafter["stationary"] == 5


def test_sampled_jacobi_converges_because_the_noise_is_fixed():
    flat = TableModel(np.zeros((1, 1, 32), np.float32))
    options = dict(drafter=drafters.Jacobi(8), sampling=Sampling(temperature=1), max_new_tokens=45)
    assert run(flat, [0], **options).stats.tokens_per_round >= 4.5


def test_lookahead_learns_text_that_it_has_not_seen():
    result = run(SUCCESSOR, [0, 7, 14, 3], drafter=drafters.Lookahead(), max_new_tokens=26)
    assert len(set(result.tokens)) == 26
    assert result.stats.accepted >= 6


def test_recycling_learns_from_rejected_nodes_and_starts_warm():
    cold = run(SUCCESSOR, [0], drafter=drafters.Recycling(), max_new_tokens=40)
    table = cold.stats.drafter["table"]
    assert table[:, 0].tolist() == [*range(1, 32), 0]
    warm = run(SUCCESSOR, [0], drafter=drafters.Recycling(table=table), max_new_tokens=40)
    assert warm.stats.rounds < cold.stats.rounds / 2

    partial = np.full((32, 8), -1, np.int32)
    partial[0, 0] = 20
    result = run(SUCCESSOR, [0], drafter=drafters.Recycling(table=partial), max_new_tokens=1)
    assert result.stats.drafter["table"][20, 0] == 21


@pytree
class Fixed(specdec.Drafter):
    tokens: np.ndarray
    chances: np.ndarray
    slots = 3

    def propose(self, state, context):
        count = (self.chances > 0).sum()[None]
        return Proposal.chain(self.tokens[None], count, chances=self.chances[None]), state


def fixed(tokens, chances):
    return Fixed(np.array(tokens, np.int32), np.array(chances, np.float32))


def test_merging_unites_equal_paths_and_keeps_the_likeliest():
    members = [fixed([1, 2, 9], [0.6, 0.3, 0.01]), fixed([1, 5, 6], [0.6, 0.4, 0.3])]
    step = first_round(drafters.Merge(members, nodes=4), [0], SUCCESSOR)
    assert (step.guesses, step.parents) == ([1, 5, 6, 2], [-1, 0, 1, 0])
    assert (step.path, step.tokens) == ([0, 3], [1, 2, 3])
    assert str(step).splitlines() == ["* [1]", "  - [5]", "    - [6]", "  * [2]", "=> [1, 2, 3]"]


@pytest.mark.parametrize(("step_cost", "count"), [(0.01, 3), (0.2, 2), (0.9, 0)])
def test_costs_cut_the_merged_tree(step_cost, count):
    costs = drafters.Costs([1 + step_cost * guesses for guesses in range(4)])
    merge = drafters.Merge([fixed([1, 2, 3], [0.8, 0.6, 0.1])], costs=costs)
    assert len(first_round(merge, [0]).guesses) == count


@pytest.mark.parametrize(("chance", "guesses"), [(0.1, [1]), (0, [7])])
def test_fallback_asks_the_next_only_if_needed(chance, guesses):
    members = [fixed([1, 0, 0], [chance, 0, 0]), fixed([7, 0, 0], [0.9, 0, 0])]
    assert first_round(drafters.Fallback(members), [0]).guesses == guesses


def test_a_member_that_is_always_wrong_loses_its_place():
    merge = drafters.Merge([fixed([31, 31, 31], [0.9, 0.8, 0.7])], costs=drafters.Costs([1, 1.2]))
    rounds = specdec.rounds(TOY, [0], eager=False, drafter=merge, max_new_tokens=20)
    counts = [len(step.guesses) for step in rounds]
    assert counts[0] > 0 == counts[-2]


def test_auto_follows_the_costs(target, draft):
    def members(costs):
        return [type(member) for member in drafters.auto(target, draft, costs=costs).drafters]

    assert drafters.DraftTree in members(COSTS)
    assert drafters.DraftTree not in members(drafters.Costs(COSTS.widths, draft_step=0.9))
    linear = drafters.Costs(np.arange(1, 33))
    assert drafters.auto(target, draft, costs=linear) == drafters.Plain()


def test_members_are_not_asked_where_a_right_token_would_save_nothing():
    @pytree
    class Counting(drafters.Lookup):
        def init(self, context):
            return jnp.zeros_like(context.room)

        def propose(self, state, context):
            return super().propose(None, context)[0], state + (context.room > 0)

        def report(self, state):
            return {"asked": state}

    merged = drafters.Merge([Counting()], costs=drafters.Costs([1, 1, 1.5, 2], batch_size=1))
    for rows, is_asked in ((1, True), (2, False)):
        first = specdec.generate(TOY, [[1, 2, 1]] * rows, drafter=merged, max_new_tokens=4)[0]
        assert (first.stats.drafter["asked"] > 0) == is_asked
    assert Gated(Counting(), merged.costs).report((7, None)) == {"asked": 7}


def test_costs_are_rescaled_for_another_batch():
    costs = drafters.Costs([1, 1, 1, 1, 1.25, 1.5], batch_size=1)
    assert costs.of_pass(jnp.arange(3), 1).tolist() == [1, 1, 1]
    assert costs.of_pass(jnp.arange(3), 2).tolist() == [1, 1, 1.5]
    assert costs.of_pass(jnp.arange(3), 12).tolist() == pytest.approx([1, 2, 3])


def test_auto_takes_fewer_slots_where_dead_ones_cost_too(target):
    padded = random_transformer(target.config, native=False)
    costs = drafters.Costs(np.maximum(1, np.arange(1, 17) / 8))
    assert drafters.auto(padded, costs=costs).slots == 7
    assert drafters.auto(target, costs=costs).slots == (15 if target.native else 7)


@pytest.mark.parametrize(
    ("widths", "batch", "slots"),
    [
        (np.interp(np.arange(1, 17), [1, 2, 4, 8, 16], [1, 1.67, 2.5, 4.1, 6.2]), 1, 15),  # Experts
        (np.maximum(1, np.arange(1, 17) / 6), 1, 15),  # A dense model, in ever larger batches
        (np.maximum(1, np.arange(1, 17) / 6), 2, 7),
        (np.maximum(1, np.arange(1, 17) / 6), 4, 3),
        (np.maximum(1, np.arange(1, 17) / 6), 5, 0),
    ],
)
def test_auto_judges_by_what_a_token_of_a_wide_pass_costs(target, widths, batch, slots):
    if not target.skips_dead_tokens:
        pytest.skip("On XLA, every slot costs time in every round.")
    costs = drafters.Costs(widths, batch_size=1)
    assert drafters.auto(target, batch_size=batch, costs=costs).slots == slots


def test_measured_costs_are_relative_and_never_fall(target, draft):
    costs = drafters.Costs.measure(target, draft)
    assert costs.widths[0] == 1 and (np.diff(costs.widths) >= 0).all() and costs.draft_step > 0
    timed = drafters.Merge([drafters.Lookup()], costs=costs)
    assert_same(run(target, [[1, 2, 1, 2]], drafter=timed), run(target, [[1, 2, 1, 2]]))


def test_one_lucky_reading_barely_moves_the_fitted_costs():
    readings = {width: max(90.0, 11.0 * width) for width in (1, 2, 4, 6, 8, 12, 16)}
    steady, lucky = (
        roofline_curve(fit_roofline(each), range(1, 17))
        for each in (readings, readings | {1: 58.0})
    )
    assert steady[[0, 15]] == pytest.approx([90, 176], rel=0.06)
    assert lucky[5] / lucky[0] < 1.15 < readings[6] / 58


def test_eager_rounds_show_a_drafter_real_values():
    seen = []

    @pytree
    class Peeking(drafters.Lookup):
        def propose(self, state, context):
            seen.append(int(context.history.length[0]))
            return super().propose(state, context)

    rounds = list(specdec.rounds(TOY, [0, 1, 2, 0], drafter=Peeking(2), max_new_tokens=2))
    assert seen == [4, 5]
    assert [step.tokens for step in rounds] == [[4], [5]]
