"""Heads in `--draft`, `auto`, `estimate`, `bench` and `tune`."""

import dataclasses

import pytest

import specdec
from specdec import SpecdecError, drafters
from specdec.analysis import Space, estimate, tune
from specdec.analysis.bench.verdicts import verdict
from specdec.decoding.statistics import Stats
from specdec.drafters.adaptive.loading import drafter_for
from specdec.methods.registry import describe
from specdec.methods.setups import Setup
from specdec.models.heads import AssistantHead
from specdec.models.heads.draft_head import TargetSpec
from tests.checkpoints import edit_tensors, write_checkpoint
from tests.drafters.table import COSTS
from tests.heads import tiny
from tests.heads.blocks.texts import NEW_TOKENS, PROMPTS
from tests.heads.test_block import FIXTURES, load, target_on

TARGET, DFLASH, DSPARK = (str(FIXTURES / x) for x in ("target", "zlab-dflash", "speculators-rnn"))
native = pytest.mark.skipif(not specdec.ops.native_available(), reason="needs the kernels")


def built(**fields):
    setup = Setup(TARGET, **fields)
    return setup.options(target_on(), setup.load_drafts(target=target_on()))["drafter"]


@native
def test_the_draft_flag_takes_a_head():
    chain = built(draft=DFLASH, method="draft", length=3)
    assert (chain.slots, chain.branches) == (3, False)
    assert chain.heads.params["head"]["weight"].format == "int8"
    assert describe(built(draft=DFLASH, method="tree:branching=1", length=3)) == describe(chain)
    tree = built(draft=DFLASH, method="tree", nodes=12, draft_quantize="int4")
    assert (tree.slots, tree.depth, tree.heads.params["head"]["weight"].format) == (12, 4, "int4")
    assert (
        built(draft=DSPARK, method="draft", rule="confidence", confidence=0.3).min_confidence == 0.3
    )


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        (dict(method="draft", lookup=True), "cannot be part of a chain"),
        (dict(method="draft", rule="confidence"), "does not apply to this head"),
        (dict(method="tree:floor=0.1"), "no option 'floor'"),
        (dict(method="draft", length=9), "from 1 to 4"),
    ],
)
def test_flags_that_do_not_fit_a_head_are_refused(fields, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        built(draft=DFLASH, **fields)


def test_an_assistant_finds_its_drafter_which_nothing_else_imports():
    head = AssistantHead({}, target_on().config, taps=(5,), target=TargetSpec(16))
    assert type(drafter_for(head)).__name__ == "Assistant"


def test_auto_leaves_out_a_head_that_cannot_pay():
    head = load("zlab-dflash")
    assert "DraftBlock" in describe(drafters.auto(target_on(), head, costs=COSTS))
    dear = dataclasses.replace(COSTS, draft_step=3.0)
    assert "DraftBlock" not in describe(drafters.auto(target_on(), head, costs=dear))


def test_auto_makes_a_dear_autoregressive_head_shallow_before_it_leaves_it_out():
    head = drafters.load(tiny.FILES / "trained", tiny.target())

    def depths(draft_step):
        costs = dataclasses.replace(COSTS, draft_step=draft_step)
        members = drafters.auto(tiny.target(), head, costs=costs).drafters
        return [member.depth for member in members if member.taps]

    assert [depths(draft_step) for draft_step in (0.5, 2.0, 4.0)] == [[5], [2], []]


@native
@pytest.mark.slow
def test_auto_pauses_a_head_whose_tokens_are_rejected():
    def drafted(draft_step):
        costs = drafters.Costs([1.0] * 16, draft_step)
        drafter = drafters.auto(target_on(), load("zlab-sliding"), costs=costs)
        # Without the memory, all draft tokens are the head's.
        drafter = dataclasses.replace(drafter, drafters=drafter.drafters[1:], costs=None)
        results = specdec.generate(target_on(), PROMPTS, drafter=drafter, max_new_tokens=NEW_TOKENS)
        return Stats.pooled([result.stats for result in results]).drafted

    assert 0 < drafted(1.5) < drafted(0.0) / 2


@pytest.mark.slow
def test_estimate_predicts_a_heads_acceptance_length():
    head, options = load("zlab-dflash", branching=1), dict(max_new_tokens=NEW_TOKENS, batch_size=4)
    found = estimate(target_on(), head, PROMPTS, **options)
    results = specdec.generate(target_on(), PROMPTS, drafter=head, **options)
    lengths = [each.tokens_per_round for each in found.predictions]
    assert lengths[-1] == pytest.approx(Stats.pooled([r.stats for r in results]).tokens_per_round)
    assert lengths[0] == 1 and 1.5 < lengths[1] <= 2 < lengths[2] <= 3
    assert "acceptance length" in str(found)


@pytest.mark.slow
def test_tune_times_a_heads_chain_its_tree_and_auto_and_bench_would_warn():
    setup = Setup(TARGET, max_new_tokens=NEW_TOKENS, batch_size=4)
    found = tune(setup, Space((DFLASH,), ("none",)), PROMPTS)
    assert [each.method for each in found.finalists.values()] == ["plain", "draft", "tree", "auto"]
    assert all(each.matched == len(PROMPTS) for each in found.report.overall.values())
    assert "WARNING" not in str(found.report)
    plain, chain, *_ = found.report.overall.values()
    poor = dataclasses.replace(chain, acceptance_by_depth=[0.3], rounds=50)
    assert "WARNING: only 30%" in verdict({"plain": plain, "chain": poor})[0]


@pytest.mark.slow
def test_a_built_in_head_is_used_unasked_and_by_the_targets_name(tmp_path):
    from tests.heads.references import Mtp  # It imports torch.

    Mtp(write_checkpoint(tmp_path, "qwen3_5_text")).save()
    target, setup = (
        specdec.load(tmp_path),
        Setup(str(tmp_path), draft=f"{tmp_path}/", method="draft"),
    )
    assert "MtpHead" in describe(drafters.auto(target, costs=COSTS))
    assert "MtpHead" in describe(setup.options(target, setup.load_drafts())["drafter"])
    edit_tensors(tmp_path, lambda found: {k: x for k, x in found.items() if k != "mtp.norm.weight"})
    with pytest.warns(UserWarning, match="without the target's built-in head.*lacks"):
        assert [*map(type, drafters.auto(target, costs=COSTS).drafters)] == [drafters.Memory]


def test_the_heads_flag_takes_a_published_head():
    setup = Setup(str(tiny.FILES / "target"), method="eagle", heads=str(tiny.FILES / "trained"))
    drafter = setup.options(tiny.target(), [])["drafter"]
    assert isinstance(drafter, drafters.Eagle) and drafter.heads.kind == "eagle3"
