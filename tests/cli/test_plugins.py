"""A researcher's own drafter, verifier and objective, from a file outside the package."""

import csv
import json
import sys
import types

import pytest

import specdec
from specdec import SpecdecError, drafters, verifiers
from specdec.analysis import Setup
from specdec.checkpoints.export import export
from specdec.cli.main import main
from specdec.methods import plugins, registry
from specdec.methods.registry import METHODS, VERIFIERS
from specdec.training.recipes import OBJECTIVES
from tests.checkpoints import edit_json, write_tokenizer
from tests.training import tiny

SOURCE = """
from __future__ import annotations

import jax.numpy as jnp

import specdec
from specdec import training


@specdec.pytree
class Echo(specdec.Drafter):
    slots: int = specdec.static(default=2)
    label: str = specdec.static(default="")
    threshold: float = 0.5
    heads: int = 1
    branches = False

    def propose(self, state, context):
        return specdec.Proposal.chain(jnp.repeat(context.history.last(1), self.slots, 1)), state


@specdec.pytree
class Credulous(specdec.Verifier):
    token: int = 5

    def verify(self, proposal, target, noise):
        return specdec.Outcome(proposal.count - 1, jnp.full_like(proposal.count, self.token))


@specdec.pytree
class Scaled(training.NextToken):
    scale: float = 1.0

    def loss(self, params, batch, key):
        return super().loss(params, batch, key) | {"scale": jnp.float32(self.scale)}


def tree(draft, target, width, length=2):
    return specdec.drafters.DraftTree(draft, nodes=width + target.vocab_size, length=length)


def nothing():
    return 3


specdec.register_method("echo", Echo)
specdec.register_method("credulous", Credulous)
specdec.register_method("scaled", Scaled)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    export(tiny.model(vocab_size=101), folder := tmp_path_factory.mktemp("model"))
    edit_json(write_tokenizer(folder) / "config.json", eos_token_id=2)
    return str(folder)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The researcher's directory, which is not on the path of a console script."""
    (tmp_path / "ideas.py").write_text(SOURCE)
    (tmp_path / "broken.py").write_text("import no_such_package")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield tmp_path
    sys.modules.pop("ideas", None)
    while registry._registered:
        kind, name = registry._registered.pop()
        del registry._TABLES[kind][name]


@pytest.mark.filterwarnings("ignore:.*exact")
def test_a_drafter_and_a_verifier_run_in_bench_and_generate(model, folder, capsys, monkeypatch):
    monkeypatch.setattr("specdec.analysis.bench.plots.draw", lambda _: {})
    (folder / "prompts.txt").write_text("abc\n")
    rows = "--methods=mine=echo:slots=3,loose=ideas:Echo:verifier=ideas:Credulous:token=7:slots=3"
    shared = [f"--target={model}", "--max_new_tokens=8", "--prompts=prompts.txt"]
    assert main(["bench", *shared, "--plugins=ideas", rows, "--out=out", "--noshares"]) == 0
    shown = capsys.readouterr()
    assert "Method mine: Echo(slots=3" in shown.err
    assert "It is LOSSY" in shown.out and "rounding" not in shown.out
    with open(folder / "out/report.csv", newline="") as file:
        found = [(row["method"], row["exact"], row["matched"]) for row in csv.DictReader(file)]
    assert found == [("plain", "True", "1"), ("mine", "True", "1"), ("loose", "False", "0")]

    config = {"method": "ideas:Echo:slots=3", "verifier": "credulous:token=7"}
    (folder / "setup.json").write_text(json.dumps(config))
    assert main(["generate", *shared, "--config=setup.json", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["tokens"][3:] == [7] * 5 and not result["exact"]

    (folder / "ideas.py").write_text(SOURCE.replace("last(1)", "last(2)[:, :1]"))
    assert main(["bench", *shared, "--plugins=ideas", rows, "--out=out"]) == 2
    assert "another run: plug-in code of mine was" in capsys.readouterr().err


def test_an_objective_trains_by_the_name_that_a_python_config_registers(model, folder):
    (folder / "data.csv").write_text("prompt,answer\nab,cd\nef,gh\n")
    (folder / "run.py").write_text(
        "import ideas\nfrom ml_collections import ConfigDict\n"
        "def get_config():\n"
        "    trainer = dict(steps=1, length=16)\n"
        "    return ConfigDict(dict(objective='scaled:scale=3', trainer=trainer))\n"
    )
    assert main(["train", "--config=run.py", f"--model={model}", "--data=data.csv", "--out=o"]) == 0
    assert specdec.training.read_metrics("o")[-1]["scale"] == 3


def test_parameters_get_the_models_the_flags_and_the_settings(target, draft):
    def built(method, drafts=(), **fields):
        setup = Setup("t", method=method, draft=["d"] * len(drafts), **fields)
        return setup.options(target, drafts)["drafter"]

    tree = built("ideas:tree:width=3", [draft], length=4)
    assert tree.model is draft and (tree.nodes, tree.length) == (3 + target.vocab_size, 4)
    # The class's own fields win over the flags of the same names, and text stays text.
    echo = built("ideas:Echo:threshold=1:heads=4:label=007")
    assert (echo.threshold, echo.heads, echo.label) == (1, 4, "007")
    assert built("lookup:min_match=2:length=3") == drafters.Lookup(3, min_match=2)
    assert built("jacobi:block=3:sliding=false") == drafters.Jacobi(3, sliding=False)
    assert built("tree:beam=2:rule=heuristic", [draft]).length == 12
    with pytest.raises(SpecdecError, match="nothing must return a Drafter, not int"):
        built("ideas:nothing")


def test_a_spec_that_sets_flags_is_the_set_up_of_those_flags():
    setup = Setup("t", method="chain:draft=a+b:length=4+2:translate:verifier=lenient:lenience=0.3")
    flags = dict(draft=("a", "b"), length=(4, 2), translate=True, verifier="lenient", lenience=0.3)
    assert setup.changed() == dict(target="t", method="chain", **flags)
    rule = Setup("t", method="lookup", verifier="threshold:probability=0.2").make_verifier()
    assert rule == verifiers.Threshold(0.2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method=absent:Echo", "No module named 'absent'"),
        ("--plugins=broken", "'broken': ModuleNotFoundError: No module named 'no_such_package'"),
        ("--method=ideas:Absent", "no class or function 'Absent'"),
        ("--method=ideas:Credulous", "ideas:Credulous is no method"),
        ("--method=specdec:Drafter", "every abstract method"),
        ("--method=lookup --verifier=ideas:Echo", "ideas:Echo is no verifier"),
        ("--method=echo", "no method 'echo'"),
        ("--method=ideas:Echo:depth=3", "unknown option, 'depth'. It has: slots, label"),
        ("--method=ideas:Echo:slots=1.5", "takes int values, not 1.5"),
        ("--method=ideas:Echo:slots", "takes int values, not True"),
        ("--method=ideas:Echo --length=3", "length does not apply"),
        ("--method=ideas:Echo --draft=d", "takes 0 draft"),
        ("--method=ideas:tree --draft=d", "Add :width=VALUE"),
        ("--method=ideas:tree:width=2", "takes 1 draft"),
        ("--method=specdec.drafters:Merge", "Name a function that passes it"),
        ("--method=jacobi:block=3 --length=4", "set both"),
        ("--method=specdec.drafters:auto --verifier=rejection", "a seed would not repeat"),
        ("--method=lookup --verifier=lenient:lenience=some", "takes float values"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(flags, message, capsys):
    assert main(["generate", "--target=absent", "--prompt=a", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_registering():
    for lenience in (0.2, 0.3):  # As when a notebook's cell runs twice.
        specdec.register_method("own", lambda x=lenience: verifiers.Lenient(x), kind="verifier")
    assert Setup("t", method="plain", verifier="own").make_verifier() == verifiers.Lenient(0.3)
    for name, build, message in [
        ("plain", drafters.Lookup, "built-in drafter"),
        ("a:b", drafters.Lookup, "only letters"),
        ("mine", specdec.Verifier, "does not define verify"),
        ("mine", dict, "Cannot register"),
        ("mine", drafters.Lookup(), "Cannot register"),
    ]:
        with pytest.raises(SpecdecError, match=message):
            specdec.register_method(name, build)


def test_listed_classes_have_names():
    module = types.SimpleNamespace(NewIdea2=drafters.Lookup, Base=specdec.Drafter, auto=print)
    module.__all__ = list(vars(module))
    assert plugins.listed(module, specdec.Drafter) == {"new_idea2": drafters.Lookup}
    assert METHODS.keys() >= {"lookup", "recycling", "medusa", "eagle", "corpus"}
    assert VERIFIERS["match_greedy"] is verifiers.MatchGreedy
    assert OBJECTIVES["exit_classifier"] is specdec.training.ExitClassifier


def test_a_plug_ins_digest_follows_the_files_that_it_imports(folder):
    (folder / "kit").mkdir()
    (folder / "kit/sizes.py").write_text("from .deep import SLOTS\n")
    (folder / "kit/deep.py").write_text("SLOTS = 1\n")
    (folder / "uses_kit.py").write_text(
        "import json, jax\ndef make():\n    from kit import sizes\n"
    )
    make = plugins.import_module("uses_kit").make
    before = plugins.code_digest(make)
    (folder / "unused.py").write_text("A = 1\n")
    assert plugins.code_digest(make) == before
    (folder / "kit/deep.py").write_text("SLOTS = 2\n")
    assert plugins.code_digest(make) != before
