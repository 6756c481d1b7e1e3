"""Data files, configs and `specdec train`."""

import json

import pytest

import specdec
from specdec import SpecdecError, training
from specdec.checkpoints.export import export
from specdec.cli.main import main
from specdec.methods.config_files import read_config
from specdec.methods.registry import describe_method
from specdec.methods.setups import Setup
from specdec.training.recipes import Recipe
from tests.checkpoints import edit_json, write_tokenizer
from tests.training import tiny


def test_templates_read_json_lines_and_csv(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"Db": "x", "question": "Sum {it}?", "answer": 0}\n')
    (tmp_path / "a.csv").write_text("db;question;answer\nx;Sum {it}?;0\n")
    for name in ("a.jsonl", "a.csv"):
        pairs = training.read_pairs(tmp_path / name, prompt="{db}: {question}", group="{db}")
        assert pairs == [training.Pair("x: Sum {it}?", "0", "x")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no examples"),
        ('{"prompt": "a", "answer": "b"}\n{"prompt": "a"', "line 2"),
        ('{"prompt": "a", "answer": "b"}\n{"prompt": "a"}', "line 2: 'answer' is missing"),
        ('{"prompt": "a", "answer": ["b"]}', "line 1: 'answer' is not text"),
        ('"text"', "line 1"),
    ],
)
def test_a_malformed_file_names_its_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(SpecdecError, match=message):
        training.read_pairs(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"out": ""}, "No out"),
        ({"objective": "magic"}, "no objective 'magic'"),
        ({"objective": "distillation"}, "needs a target"),
        ({"options": {"count": 3}}, "unknown option, 'count'"),
        ({"options": {"smoothing": "much"}}, "smoothing of objective=next_token takes float"),
        ({"objective": "medusa:count=2", "options": {"count": 3}}, "set both"),
        ({"objective": "specdec.drafters:Lookup"}, "is no objective"),
        ({"trainer": {"steps": 0}}, "steps must be from"),
        ({"trainer": 5}, "trainer must be a dict"),
        ({"text": "target"}, "does not fit"),
        ({"collect": {"block": 4}}, "collect applies only"),
    ],
)
def test_bad_configs_are_refused(keys, message):
    with pytest.raises(SpecdecError, match=message):
        Recipe(**{"model": "m", "data": "d", "out": "o"} | keys)


def test_the_shipped_configs_are_valid(pytestconfig):
    paths = list((pytestconfig.rootpath / "configs/training").glob("*.py"))
    assert paths
    for path in paths:
        Recipe(**read_config(path, Recipe) | {"data": "d", "out": "o"})


def tiny_checkpoint(tmp_path):
    (model := tmp_path / "model").mkdir()
    export(tiny.model(vocab_size=101), model)
    edit_json(write_tokenizer(model) / "config.json", eos_token_id=2)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("task", ["gsm8k", "spider"])
def test_the_7b_configs_train_a_tiny_model(pytestconfig, tmp_path, capsys, task):
    config = read_config(pytestconfig.rootpath / f"configs/training/cllm_7b_{task}.py", Recipe)
    config["collect"] |= {"max_new_tokens": 16}
    config["trainer"] |= {"steps": 2, "length": 128, "scored": 64}
    (tmp_path / "run.json").write_text(json.dumps(config))
    (tmp_path / "data.csv").write_text("schema,question,query,answer\na,b,cd,cd\ne,f,gh,gh\n")
    paths = {"config": "run.json", "data": "data.csv", "out": "out", "model": "model"}
    tiny_checkpoint(tmp_path)
    assert main(["train", *(f"--{flag}={tmp_path / name}" for flag, name in paths.items())]) == 0
    assert "Step 2 of 2, loss" in capsys.readouterr().err


def test_the_command_trains_heads_on_the_models_own_text(tmp_path, capsys):
    model = tiny_checkpoint(tmp_path)
    (tmp_path / "data.csv").write_text("prompt,answer\nab,cd\nef,gh\n")
    config = {
        "model": str(model),
        "data": str(tmp_path / "data.csv"),
        "objective": "medusa",
        "options": {"count": 2},
        "text": "model",
        "collect": {"max_new_tokens": 6, "temperature": 1.0},
        "trainer": {"steps": 2, "length": 16, "dtype": "bfloat16"},
    }
    (tmp_path / "run.json").write_text(json.dumps(config))
    command = ["train", f"--config={tmp_path / 'run.json'}", f"--out={tmp_path / 'heads'}"]
    assert main(command) == 0
    assert "Step 2 of 2, loss" in capsys.readouterr().err
    setup = Setup(str(model), method="medusa", heads=str(tmp_path / "heads"))
    assert setup.options(setup.load_target(), [])["drafter"].depth == 2
    shown = describe_method(setup.options(setup.load_target(), []))
    assert "Medusa(" in shown and "sample" not in shown

    assert main([*command, f"--export={tmp_path / 'x'}"]) == 2
    assert "has no checkpoint" in capsys.readouterr().err
    assert main(["generate", f"--target={tmp_path / 'heads'}", "--prompt=a"]) == 2
    assert "not a model" in capsys.readouterr().err
    edit_json(tmp_path / "heads/heads.json", kind="hydra")
    with pytest.raises(SpecdecError, match="kind 'hydra', whose class has not been imported"):
        specdec.load(tmp_path / "heads")
