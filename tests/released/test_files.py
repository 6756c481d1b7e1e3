"""What the release stored still opens, and is recognised.

The tests that compile a decoding loop are in test_resuming.py.
"""

import csv
import gzip
import hashlib
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specdec
from specdec import SpecdecError, drafters, ops, training
from specdec.cli.main import main
from specdec.methods.config_files import read_config
from specdec.methods.setups import Setup
from specdec.models import TransformerConfig, random_transformer
from specdec.storage import offload
from specdec.training.examples import digest
from tests.released import calls
from tests.released.conftest import edit_header

needs_kernels = pytest.mark.skipif(not ops.native_available(), reason="Needs the native kernels.")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize("kind", ["medusa", "eagle", "exit"])
def test_heads_load_with_their_weights_and_know_their_target(model, kind):
    heads, stored = calls.load(kind), load_file(f"{kind}/model.safetensors")
    assert heads.kind == kind
    loaded = sorted(np.sort(leaf, None).tolist() for leaf in jax.tree.leaves(heads.params))
    assert loaded == sorted(np.sort(array, None).tolist() for array in stored.values())
    heads.check(model)
    with pytest.raises(SpecdecError, match="trained for base"):
        heads.check(calls.load("tuned"))


@pytest.mark.parametrize("kind", ["medusa", "eagle"])
def test_stored_heads_load_as_published_ones_do(model, kind):
    drafter = drafters.load(kind, model, nodes=3)
    assert (drafter.heads.kind, drafter.slots) == (kind, 3)
    for flags in ({"method": kind, "heads": kind}, {"method": "tree", "draft": kind}):
        setup = Setup("base", **flags)
        assert type(setup.options(model, setup.load_drafts())["drafter"]) is type(drafter)
    tuned = calls.load("tuned")
    with pytest.raises(SpecdecError, match="strict=False"):
        drafters.load(kind, tuned)
    assert drafters.load(kind, tuned, strict=False).heads.kind == kind
    with pytest.raises(SpecdecError, match=r"trained for base.*other sizes"):
        drafters.load(kind, random_transformer(TransformerConfig(vocab_size=32)), strict=False)


def test_an_unfinished_run_resumes_to_the_released_weights(model):
    with pytest.raises(SpecdecError, match="has not finished"):
        calls.load("unfinished")
    reports = []
    calls.train(calls.objectives(model)["tuned"], "unfinished", progress=reports.append)
    assert [report.done for report in reports] == [3, 4]
    ours, theirs = (calls.load(name).params for name in ("unfinished", "tuned"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), ours, theirs)
    ours, theirs = ([r["loss"] for r in training.read_metrics(x)] for x in ("unfinished", "tuned"))
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_run_of_each_objective_is_recognised(model, expected, monkeypatch):
    # No batch is made, so the examples need not suit each objective.
    monkeypatch.setattr("specdec.training.trainer.Stream", lambda *_: None)
    recording = calls.record(model)
    runs = {name: (each, calls.EXAMPLES) for name, each in calls.objectives(model).items()}
    runs["recorded"] = training.TunedLens(model, recording=recording), recording.examples()
    for name, identity in expected["identities"].items():
        (folder := Path(f"{name}-run")).mkdir()
        manifest = {"version": 1, "finished": True, "run": identity}
        (folder / "specdec.json").write_text(json.dumps(manifest))
        objective, examples = runs[name]
        training.train(objective, examples, folder, calls.SETTINGS, progress=pytest.fail)
        with pytest.raises(SpecdecError, match="its data is"):
            training.train(objective, examples[1:], folder, calls.SETTINGS)


def test_a_manifest_that_a_kill_left_half_written_is_ignored():
    Path("killed").mkdir()
    Path("killed/.specdec.json.partial").write_text('{"vers')
    with training.runs.claim("killed", {"kind": "any"}) as folder:
        assert json.loads((folder / "specdec.json").read_text())["run"] == {"kind": "any"}
    assert not Path("killed/.specdec.json.partial").exists()


def test_a_training_config_finds_its_finished_run():
    before = contents("configured")
    assert main(["train", "--config=training.json"]) == 0
    assert contents("configured") == before
    assert [record["step"] for record in training.read_metrics("configured")] == [1, 2, 3, 4]


def test_a_setup_is_read():
    setup = Setup(**read_config("setup.json"))
    assert setup.options(setup.load_target(), [])["drafter"] == drafters.Lookup(length=2)
    assert (setup.target, setup.max_new_tokens, setup.seed) == ("base", 8, 0)


def test_trajectories_are_read_back(model, expected):
    trajectories = calls.collect(model, progress=pytest.fail)
    assert calls.summary(trajectories) == expected["trajectories"]
    assert digest(trajectories) == expected["trajectories digest"]
    with pytest.raises(SpecdecError, match="its sampling is"):
        calls.collect(model, sampling=specdec.Sampling(temperature=1))


def test_a_recording_is_read_back(model, expected):
    recording = calls.record(model)
    assert recording.tokens.tolist() == expected["recorded tokens"]
    np.testing.assert_array_equal(
        recording.states[8:], load_file("recording/1.safetensors")["states"]
    )


def test_an_index_equals_one_built_today(model):
    stored = drafters.CorpusIndex.load("corpus.index")
    fresh = drafters.CorpusIndex.build(calls.DOCUMENTS, model)
    jax.tree.map(np.testing.assert_array_equal, stored, fresh)
    drafters.Corpus(stored).check(model)


def test_a_pickled_result_opens_with_every_field(expected):
    result = pickle.loads(Path("result.pickle").read_bytes())
    assert isinstance(result, specdec.Result) and isinstance(result.stats, specdec.Stats)
    assert result.tokens == expected["drafted"]["medusa"]["tokens"]
    assert result.to_dict()["stats"]["tokens_per_round"] == 8 / result.stats.rounds
    assert result == pickle.loads(pickle.dumps(result))
    assert "8 tokens" in result._repr_html_() and "Result(" in repr(result)


@pytest.mark.parametrize("form", ["xla", pytest.param("native", marks=needs_kernels)])
def test_an_offload_file_is_reused_or_replaced(form, expected):
    """The file is given the name and the key that the release would give it in this folder."""
    texts, base = expected["offload"][form], Path("base").resolve()
    stats = {name: (base / name).stat() for name in ("config.json", "model.safetensors")}
    times = [(name, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for name, x in stats.items()]
    name = hashlib.sha256(texts["name"].replace("FOLDER", str(base)).encode()).hexdigest()[:32]
    key = hashlib.sha256(texts["key"].replace("TIMES", str(times)).encode()).digest()
    stored = gzip.decompress(Path(f"{form}.weights.gz").read_bytes())
    path = Path(f"{name}.weights")
    path.write_bytes(stored[:12] + key + stored[44:])
    paged, plain = (specdec.load("base", native=form == "native", offload=x) for x in (".", False))
    jax.tree.map(np.testing.assert_array_equal, paged.params, plain.params)
    assert list(Path().glob("*.weights")) == [path]


def test_a_killed_offload_leaves_nothing_behind():
    path = Path("killed.weights")
    Path(".killed.weights.partial").write_text("part")
    ones = np.ones(3, np.float32)
    np.testing.assert_array_equal(offload.map_weights(path, "", [ones], lambda _: ones), [ones])
    assert list(Path().glob("*.partial")) == []


@pytest.mark.filterwarnings("ignore:.*already in")
def test_a_finished_benchmark_is_read_on_any_machine(model, expected):
    edit_header("bench", {"processor": "another", "jax": "0.0"})
    before = Path("bench/results.jsonl").read_bytes()
    with pytest.warns(UserWarning, match="holds earlier results") as caught:
        report = calls.benchmark(model, "bench")
    assert any("processor was 'another'" in str(each.message) for each in caught)
    assert report.overall["lookup"].speedup.value == pytest.approx(expected["speedup"])
    assert (report.overall["lookup"].matched, report.overall["plain"].tokens) == (2, 16)
    assert "another" in str(report)
    assert Path("bench/results.jsonl").read_bytes() == before
    with pytest.raises(SpecdecError, match="methods was"):
        calls.benchmark(model, "bench", drafters.Lookup(length=3))


@needs_kernels
@pytest.mark.filterwarnings("ignore:.*(already in|earlier results)")
def test_the_command_reports_a_finished_benchmark_again(capsys):
    before = Path("bench-command/results.jsonl").read_bytes()
    assert main(calls.BENCH_COMMAND) == 0
    assert "lookup:length=2" in capsys.readouterr().out
    assert Path("bench-command/results.jsonl").read_bytes() == before


@pytest.mark.filterwarnings("ignore:.*(already in|earlier results)")
@pytest.mark.parametrize("out", ["bench-batches", "bench-judged"])
def test_a_benchmark_of_version_1_gives_every_figure_that_it_gave(model, out):
    def rows():
        return list(csv.DictReader(Path(out, "report.csv").read_text().splitlines()))

    stored, before = rows(), Path(out, "results.jsonl").read_bytes()
    report = calls.benchmark_in_batches(model, out)
    assert list(report.categories) == ["a", "mixed"] and not report.answers
    assert Path(out, "results.jsonl").read_bytes() == before
    for old, new in zip(stored, rows(), strict=True):
        # Estimates that added up to more than their round left a negative rest. They are scaled.
        parts = [key for key in ("round_checking", "round_drafting") if old[key]]
        scale = min(float(old["round_total"]) / sum(float(old[key]) for key in parts), 1)
        old |= {key: float(old[key]) * scale for key in parts}
        for key in (key for key in old if new[key] != old[key]):
            assert float(new[key]) == pytest.approx(float(old[key])), key
