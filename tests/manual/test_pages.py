"""Runs each page's Python blocks in order. A tiny checkpoint stands in for every named one."""

import dataclasses
import functools
import json
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import soundfile

import specdec
from specdec import training
from tests import encoders
from tests.checkpoints import write_checkpoint, write_tokenizer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PLUGINS = ROOT / "docs" / "plugins.md"
# Compiling takes longer with each layer, so only the pages that name layers get several.
LAYERS = {"early-exit.md": 7, "learned-drafter.md": 3, "training.md": 4}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    @functools.cache
    def write(layers):
        sizes = dict(max_position_embeddings=512, num_attention_heads=4, num_hidden_layers=layers)
        return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("tiny"), **sizes))

    return write


@pytest.fixture
def given(page, checkpoints, tmp_path, monkeypatch):
    """The files and names that the pages take for granted."""
    checkpoint = checkpoints(LAYERS.get(page.name, 1))
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"add {n} and 1", "answer": f"it is {n + 1}"} for n in range(8)]
    for name in ("pairs", "question"):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("answers.jsonl").write_text('{"text": "it is 2"}\n')
    for name in ("notes.md", "prompts.txt"):
        Path(name).write_text("one and one\ntwo and two\n")

    load, train = specdec.load, training.train

    soundfile.write("speech.wav", encoders.sound(3000), 16_000)

    def load_tiny(name, **options):
        for family, write in (("t5", encoders.write_t5), ("whisper", encoders.write_whisper)):
            if re.match(f"(google/flan-|openai/){family}", str(name)):
                return load(write(tmp_path / name), **options)
        return load(name if str(name).startswith("runs/") else checkpoint, **options)

    def train_briefly(objective, data, out, settings, **options):
        return train(objective, data, out, dataclasses.replace(settings, steps=2), **options)

    monkeypatch.setattr(specdec, "load", load_tiny)
    monkeypatch.setattr(training, "train", train_briefly)
    models = {"target": load(checkpoint), "draft": load(checkpoint, quantize="int8")}
    texts = {"name": "any/model", "prompt": "one and", "prompts": ["one and", "two and"]}
    return {"__name__": __name__, "specdec": specdec, "jax": jax, "np": np} | models | texts


def run(page, names):
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page != PLUGINS], ids=lambda p: p.name
)
def test_the_code_runs(page, given):
    run(page, given)


def test_the_plugins_page_stands_alone_and_its_guesses_are_accepted(capsys):
    run(PLUGINS, names := {"__name__": __name__})
    assert "* [" in capsys.readouterr().out
    assert max(block.count("\n") for block in blocks(PLUGINS) if "specdec.Drafter" in block) < 30
    assert len(set(names["plain"].tokens)) > 5
    assert names["fast"].stats.tokens_per_round > 2
    assert 0 < names["drafted"].stats.accepted < names["drafted"].stats.drafted


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_pictures_exist(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []


def test_the_flags_page_is_current(capsys):
    runpy.run_path(str(ROOT / "docs" / "list_flags.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs" / "flags.md").read_text(), "Run make format."
