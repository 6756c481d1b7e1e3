"""A head that is loaded for a target on a mesh."""

import pytest

import specdec
from specdec import drafters
from tests.checkpoints import write_checkpoint
from tests.heads import test_block, tiny


@pytest.mark.parametrize(
    "mesh", ["data=2,model=4", pytest.param("data=4", marks=pytest.mark.matrix)]
)
def test_a_head_lies_where_its_target_does_and_needs_the_same_rounds(mesh):
    target = tiny.target(mesh=mesh)
    drafter = drafters.load(tiny.FILES / "trained", target, **tiny.CHAIN)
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


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["mtp", "assistant"])
def test_a_split_head_proposes_the_trees_of_one_device(kind, tmp_path):
    from tests.heads.references import Assistant, Mtp

    if kind == "mtp":
        Mtp(write_checkpoint(tmp_path, "qwen3_5_text")).save()
        model = head = tmp_path
    else:
        reference = Assistant(tmp_path)
        reference.model.save_pretrained(reference.folder)
        model, head = tmp_path / "target", reference.folder
        with pytest.raises(specdec.SpecdecError, match="cannot share 2 key-value heads among 4"):
            drafters.load(head, specdec.load(model, mesh="model=4"))
    found = []
    for target in (specdec.load(model, native=False), specdec.load(model, mesh="data=2,model=2")):
        drafter = drafters.load(head, target, nodes=30, branching=8)
        results = tiny.answers(target, drafter, sampling=specdec.Sampling(1.0))
        found.append([(result.tokens, result.stats.from_drafter) for result in results])
    assert found[0] == found[1]
    assert any(any(drafted) for _, drafted in found[0])
