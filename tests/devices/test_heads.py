"""A head that is loaded for a target on a mesh."""

import pytest

import specdec
from specdec import drafters
from tests.heads import test_block, tiny


@pytest.mark.parametrize(
    "mesh", ["data=2,model=4", pytest.param("data=4", marks=pytest.mark.matrix)]
)
def test_a_head_lies_where_its_target_does_and_needs_the_same_rounds(mesh):
    target = tiny.target(mesh=mesh)
    options = {"length": tiny.STEPS, "branching": 1, "quantize": None}
    drafter = drafters.load(tiny.FILES / "trained", target, **options)
    assert drafter.heads.is_split == ("model" in mesh)
    results = tiny.answers(target, drafter)
    assert [[*r.prompt_tokens, *r.tokens] for r in results] == tiny.expected("texts")
    assert [result.stats.rounds for result in results] == tiny.expected("rounds")


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["zlab-dflash", "zlab-dflash2"])
def test_a_block_head_needs_the_same_rounds_on_a_mesh(name):
    target = specdec.load(test_block.FIXTURES / "target", mesh="data=2,model=2")
    drafter = drafters.load(test_block.FIXTURES / name, target, branching=1)
    assert drafter.heads.is_split
    assert test_block.rounds(drafter, target) == test_block.expected(name)["rounds"].tolist()
