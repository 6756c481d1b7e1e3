"""A head that is loaded for a target on a mesh."""

import pytest

from specdec import drafters
from tests.heads import tiny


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
