"""The flags of `specdec generate` that constrain an answer."""

import json

import jsonschema
import pytest

from specdec.cli.main import main
from tests.checkpoints import write_checkpoint, write_tokenizer
from tests.processors.tiny import SCHEMA


@pytest.mark.slow
def test_answers_obey_the_flags(tmp_path, capsys):
    folder = write_tokenizer(write_checkpoint(tmp_path, max_position_embeddings=64))
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=2), "utf-16")

    def answer(*flags):
        usual = [f"--target={folder}", "--method=plain", "--prompt=Hi", "--max_new_tokens=50"]
        assert main(["generate", *usual, "--json", "--top_logprobs=2", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    result = answer(f"--json_schema={tmp_path / 'schema.json'}")
    jsonschema.validate(json.loads(result["text"]), SCHEMA)
    assert [len(top) for top in result["top_logprobs"]] == [2] * len(result["tokens"])
    assert answer(f"--json_schema={json.dumps(SCHEMA)}")["tokens"] == result["tokens"]
    assert answer("--choice= yes, a", "--choice= no")["text"] in (" yes, a", " no")
    assert answer("--regex=[0-9]{4}")["text"].isdecimal()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--regex=a", "--choice=b"], "Give one"),
        (["--json_schema=missing.json"], "Cannot read the schema 'missing.json'"),
        (['--json_schema={"not": {}}'], '["not"]'),
        ([f"--json_schema={__file__}"], "test_command.py: The schema is not JSON"),
        (["--top_logprobs=2"], "only with --json"),
    ],
    ids=["two", "missing", "unsupported", "not JSON", "no --json"],
)
def test_bad_flags_are_refused_before_the_model_loads(flags, complaint, capsys):
    assert main(["generate", "--target=/no/model", "--prompt=Hi", *flags]) == 2
    assert complaint in capsys.readouterr().err
