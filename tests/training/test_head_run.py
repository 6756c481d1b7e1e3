"""`specdec train` without a config: from prompts to a head."""

import json

import jax
import numpy as np
import optax
import pytest

import specdec
from specdec import SpecdecError, training
from specdec.checkpoints.drafts import load_draft
from specdec.checkpoints.export import export
from specdec.cli.main import main
from specdec.training import head_run
from specdec.training.answers import Answering
from specdec.training.settings import _muon
from tests.checkpoints import edit_json, write_tokenizer
from tests.heads import tiny as published
from tests.training import tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    export(tiny.model(vocab_size=101), folder := tmp_path_factory.mktemp("model"))
    edit_json(write_tokenizer(folder) / "config.json", eos_token_id=2)
    return folder


@pytest.mark.slow
def test_the_states_that_are_recorded_while_answering_are_those_of_a_reading(folder, tmp_path):
    target, prompts = specdec.load(folder), [[3, 4, 5], [6], [7, 8, 9, 10, 11]]
    answering = Answering(target, (0,), tmp_path, 6, 2)
    assert len(answering.run(prompts, 1e-9, print, False)[0]) == 2
    examples, _ = answering.run(prompts, 1e9, print, False)
    expected = specdec.generate(target, prompts, max_new_tokens=6)
    assert [x.answer for x in examples] == [x.tokens for x in expected]
    read = training.record_taps(target, examples, tmp_path / "read", [0])
    for own, other in zip(examples, read, strict=True):
        np.testing.assert_array_equal(own.taps.stored.read(), other.taps.stored.read()[:-1])


def test_long_prompts_with_short_answers_do_not_enlarge_a_step():
    objective = training.Eagle3(tiny.model())
    examples = [training.Example([1] * 1700, [2] * 30)]
    settings = head_run._settings(objective, examples, 60, {"dtype": "float32", "steps": 1})
    assert settings.length >= 1730 and settings.rows * settings.length <= 4096


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_muon_gives_the_updates_of_optax(dtype, error):
    rng = np.random.default_rng(0)
    for shape in ((8, 24), (24, 8)):
        gradient = np.float32(rng.normal(size=shape))
        rules = _muon(dtype), optax.contrib.scale_by_muon()
        own, other = (rule.update(gradient, rule.init(gradient))[0] for rule in rules)
        np.testing.assert_allclose(own / (0.2 * 24**0.5), other, atol=error)


def test_a_published_head_that_is_saved_untrained_drafts_as_before(tmp_path):
    target = published.target()
    model = head_run._stand_in(target)
    for name in ("qwen3", "trained"):
        start = load_draft(published.FILES / name, model, quantize=None, strict=False)
        objective = training.Eagle3(model, start=start)
        (tmp_path / name).mkdir()
        objective.save(objective.result(objective.init(0)), tmp_path / name)
        saved = load_draft(tmp_path / name, model, quantize=None)
        assert (saved.config, saved.taps) == (start.config, start.taps)
        jax.tree.map(np.testing.assert_array_equal, *(jax.tree.leaves(x) for x in (saved, start)))
    with pytest.raises(SpecdecError, match="only from an EAGLE-3 head"):
        training.Eagle3(model, start=model)
    for name, cause in {"3.1": "several layers", "joint": "a sliding window"}.items():
        start = load_draft(published.FILES / name, model, quantize=None, strict=False)
        with pytest.raises(SpecdecError, match=f"a head with {cause}"):
            training.Eagle3(model, start=start)


@pytest.mark.slow
def test_the_command_resumes_measures_and_starts_from_its_own_head(
    folder, tmp_path, capsys, monkeypatch
):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(f"ab{i}" for i in range(20)))
    monkeypatch.setattr(head_run, "_MOST_EPOCHS", 200)
    monkeypatch.setattr(head_run, "step_seconds", lambda *_: 0.01)
    flags = [f"--model={folder}", f"--prompts={prompts}", "--max_new_tokens=8", "--minutes=4"]

    def run(out, **changes):
        options = {"answering": print, "stepping": print, "start": None} | changes
        encoded = [specdec.load(folder).info.tokenizer.encode(f"ab{i}") for i in range(20)]
        target = specdec.load(folder)
        head_run.train_head(target, encoded, out, minutes=4.0, max_new_tokens=8, **options)

    def kill(progress):
        if progress.done > progress.total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(out := tmp_path / "head", stepping=kill)
    monkeypatch.delattr(Answering, "_write")
    assert main(["train", *flags, f"--out={out}"]) == 0
    said, notes = capsys.readouterr()
    assert "Step 1 of" not in notes and "on 2 held-out prompts" in said and "2/2 matched" in said
    assert f"specdec generate --target={folder} --draft={out}" in said
    assert not [path for path in out.iterdir() if path.is_dir()]
    losses = [step["loss"] for step in training.read_metrics(out)]
    assert losses[-1] < 0.9 * losses[0]

    before = {path: path.read_bytes() for path in out.iterdir()}
    assert main(["train", *flags[:-1], "--minutes=5", f"--out={out}"]) == 2
    assert "its minutes is 4.0, not 5.0" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.iterdir()} == before

    monkeypatch.undo()
    monkeypatch.setattr(head_run, "step_seconds", lambda *_: 1e9)
    run(tmp_path / "further", start=str(out))
    assert training.read_metrics(tmp_path / "further")[0]["loss"] < 0.9 * losses[0]


def test_flags_of_the_other_way_and_too_few_prompts_are_refused(folder, tmp_path, capsys):
    (prompts := tmp_path / "prompts.jsonl").write_text(f"{json.dumps({'prompt': 'a'})}\n" * 3)
    flags = [f"--model={folder}", f"--prompts={prompts}", f"--out={tmp_path / 'head'}"]
    for more, complaint in (
        ("--max_new_tokens=8", "at least 2 different prompts"),
        ("--minutes=0", "minutes must be"),
        ("--data=x", "--data applies only with --config"),
    ):
        assert main(["train", *flags, more]) == 2 and complaint in capsys.readouterr().err
    assert main(["train", "--config=x.json", "--minutes=1"]) == 2
    assert "only without --config" in capsys.readouterr().err
    assert not (tmp_path / "head").exists()
