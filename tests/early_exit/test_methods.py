import pytest

from specdec import SpecdecError
from specdec.cli import bench
from specdec.cli.main import main
from specdec.methods.registry import METHODS, describe_method
from specdec.methods.setups import Setup
from tests.early_exit.tiny import DRAFT, MODEL

CHANGES = dict(exit_layers=3, exit_threshold=0.5, exit_queue=0, exit_decay=4, length=2)
CHANGES |= dict(rule="heuristic")


def shown(**fields):
    setup = Setup(target="t", **fields)
    return describe_method(setup.options(MODEL, [DRAFT] * len(setup.draft)))


@pytest.mark.parametrize(
    ("base", "policy"),
    [
        (dict(method="confirm", draft="d"), "draft"),
        (dict(method="calm"), "converged"),
        (dict(method="self", exit_policy="top"), "cosine"),
    ],
)
def test_each_option_changes_the_method(base, policy):
    changes = CHANGES | {"exit_policy": policy}
    options = [key for key in METHODS[base["method"]].options if key in changes]
    found = [shown(**base)] + [shown(**base | {key: changes[key]}) for key in options]
    assert len(set(found)) == len(found) > 4
    assert {text.startswith("LOSSY") for text in found} == {base["method"] != "self"}


def test_a_self_draft_is_a_view_or_the_quantized_target():
    assert "skip=[2, 3]" in shown(method="self", exit_layers=2)
    assert "skip=[1, '3.mlp']" in shown(method="self", skip=["3.mlp", "1"])
    setup = Setup("t", revision="r", method="self", draft_quantize="int4")
    ((name, options),) = setup.load_drafts(lambda name, **options: (name, options))
    assert (name, options["quantize"], options["revision"]) == ("t", "int4", "r")


def test_a_benchmark_races_the_lossy_model(monkeypatch, tmp_path):
    def note(target, contestants, *_, **__):
        seen.append(contestants)
        raise SpecdecError("Seen.")

    seen = []
    monkeypatch.setattr(bench, "load", lambda *_, **__: MODEL)
    monkeypatch.setattr(bench, "benchmark", note)
    (tmp_path / "prompts.txt").write_text("a\n")
    flags = "--target=t --draft=d --methods=calm:exit_layers=1+2,confirm,self:skip=1+2.mlp"
    main(["bench", *flags.split(), f"--prompts={tmp_path}/prompts.txt"])
    assert [each.target.exact for each in seen[0].values()] == [False, False, True]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(method="self"), "needs --exit_layers"),
        (dict(method="self", exit_layers=[1, 2]), "need an exit_policy"),
        (dict(method="self", skip="1", exit_layers=2), "together with skip"),
        (dict(method="self", exit_layers=2, exit_queue=0), "without an exit_policy"),
        (dict(method="calm", exit_policy="lens"), "no exit_policy 'lens'"),
        (dict(method="calm", exit_policy="ponder", exit_threshold=0.5), "no effect"),
        (dict(method="calm", tolerance=0.1), "need each other"),
        (dict(method="calm", tolerance=0.1, calibration="f", exit_threshold=0.5), "which sets it"),
        (dict(method="calm", draft_quantize="int4"), "needs --draft"),
        (dict(method="confirm"), "takes 1 draft"),
        (dict(method="plain", exit_layers=2), "only to self, confirm, calm"),
    ],
)
def test_options_without_an_effect_are_refused(fields, message):
    with pytest.raises(SpecdecError, match=message):
        Setup(target="t", **fields)
