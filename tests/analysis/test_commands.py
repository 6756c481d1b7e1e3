import csv
import dataclasses
import functools
import json
import os
import re

import pytest

from specdec.analysis.tuner import tuning
from specdec.cli import bench
from specdec.cli.main import main
from specdec.methods.config_files import read_config
from specdec.methods.setups import Setup

CATEGORY = "=1+$\\frac{$\x1b[31m[/bold]<script>語"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, loader, made_up_passes):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "load", loader)
    monkeypatch.setattr(tuning, "tune", functools.partial(tuning.tune, loader=loader))
    rows = [{"prompt": "abc", "category": CATEGORY}, {"prompt": "lkj", "category": "b"}]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    (tmp_path / "hot.json").write_text('{"method": "lookup", "temperature": 1}')
    return tmp_path


def command(name, *flags):
    quick = ["--noshares"] * (name == "bench")
    return main([name, "--target=big", "--prompts=in.json", "--max_new_tokens=16", *quick, *flags])


@pytest.mark.filterwarnings("error::UserWarning")
def test_bench_writes_its_files_and_keeps_text_as_text(folder, capsys, drawn):
    flags = "--draft=middle,small", "--methods=draft:length=3", "--shares"
    assert command("bench", *flags) == 0
    shown = capsys.readouterr()
    assert "DraftModel(model=small" in shown.err and "length=3" in shown.err
    assert "Verdict:" in shown.out and "\x1b" not in shown.out
    (out,) = (folder / "results").iterdir()
    with open(out / "report.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["category"] for row in rows} == {"", "b", "'=1+$\\frac{$\\x1b[31m[/bold]<script>語"}
    assert [row["matched"] for row in rows[:2]] == ["2"] * 2
    assert (out / "speedup.png").read_bytes().startswith(b"\x89PNG")
    assert (out / "depth.pdf").read_bytes().startswith(b"%PDF")
    for row in rows[:2]:
        draft, verify, whole = (float(row[f"round_{x}"]) for x in ("drafting", "checking", "total"))
        assert int(row["round_clocked"]) >= 2 and min(draft, verify, whole - draft - verify) > 0
    page, tables = (out / "report.html").read_text(), (out / "table.tex").read_text("ascii")
    assert "<script" not in page and "&lt;script&gt;語" in page and "drafted and accepted" in page
    assert page.count('src="data:image/svg') == page.count("src=") == 6
    assert r"=1+\$\textbackslash{}frac\{\$\textbackslash{}x1b{[}31m" in tables
    assert "big (0.00 GB) with small, batch 1, temperature 0; 2 answers" in tables


@pytest.mark.filterwarnings("ignore:.*already in")
def test_a_sweep_is_one_table_and_grows_without_measuring_again(folder, capsys):
    flags = "--sweep=lookup:length=2,7", "--out=out"
    assert command("bench", *flags, "--temperature=0,1", "--top_k=5") == 0
    first = folder / "out/temperature=0,batch_size=1/results.jsonl"
    measured = first.read_bytes()
    capsys.readouterr()
    assert command("bench", *flags, "--temperature=0,1,2", "--top_k=5") == 0
    assert first.read_bytes() == measured and capsys.readouterr().out.count("tokens/s") == 1
    with open(folder / "out/report.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if not row["category"]]
    names = "plain", "lookup:length=2", "lookup:length=7"
    assert [(float(x["temperature"]), x["method"], x["matched"]) for x in rows] == [
        (level, name, "2") for level in (0, 1, 2) for name in names
    ]
    assert command("bench", *flags) == 2 and "holds a sweep" in capsys.readouterr().err
    (folder / "out/notes.txt").write_text("Mine")
    assert command("bench", *flags, "--overwrite") == 0
    assert not first.parent.exists() and (folder / "out/notes.txt").exists()


def test_an_edit_is_named_before_a_model_is_loaded(folder, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))  # A shell leaves this ~ as it is.
    assert command("bench", "--methods=a=lookup:length=2", "--out=~/out") == 0
    measured = (folder / "out/results.jsonl").read_bytes()
    assert command("bench", "--methods=lookup", "--out=out", "--overwrite", "--chat_options=x") == 2
    (folder / "in.json").write_text('["abc"]')
    monkeypatch.setattr(bench, "load", None)
    assert command("bench", "--methods=a=lookup:length=3", "--out=out") == 2
    assert "length of a was [2] and is now [3]; prompts was '2 with" in capsys.readouterr().err
    assert (folder / "out/results.jsonl").read_bytes() == measured


def test_bench_explains_a_full_disk_and_keeps_what_it_has(folder, capsys, monkeypatch):
    def bench_until(writes):
        left = iter(range(writes))

        def fsync(_):
            if next(left, None) is None:
                raise OSError(28, "No space left on device")

        monkeypatch.setattr(os, "fsync", fsync)
        return command("bench", "--methods=lookup", "--out=out"), capsys.readouterr().err

    status, err = bench_until(2)
    assert status == 2 and "Cannot write out/results.jsonl: No space left on device" in err
    measured = (folder / "out/results.jsonl").read_bytes()
    (folder / "out/report.txt").write_text("An earlier report")
    with pytest.warns(UserWarning, match="1 of 2 batches are already"):
        status, err = bench_until(2)
    assert status == 2 and "Cannot write the report to out: No space left on device" in err
    assert (folder / "out/results.jsonl").read_bytes().startswith(measured)
    assert (folder / "out/report.txt").read_text() == "An earlier report"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods=magic"], "no method 'magic'"),
        (["--methods=draft"], "takes 1 draft"),
        (["--methods=lookup:size=3"], "unknown option, 'size'"),
        (["--methods=lookup:length=x"], "length takes int"),
        (["--methods=lookup:nodes=3"], "does not apply"),
        (["--methods=a=lookup,a=jacobi"], "Two methods are named a"),
        (["--methods=named=hot.json"], "Method named: It sets temperature"),
        (["--methods=hot.json"], "--temperature"),
        (["--methods=lookup", "--draft=small"], "uses --draft"),
        (["--methods=lookup", "--out=in.json"], "Cannot write"),
        (["--temperature=0,hot"], "--temperature takes numbers"),
        (["--batch_size=1,0"], "batch_size"),
        (["--batch_size=2", "--concurrency=2"], "not both"),
        (["--sweep=lookup"], "lists no values"),
        (["--sweep=lookup:length=2,x"], "length takes int"),
        (["--per_category=0"], "per_category"),
    ],
)
def test_bench_refuses(flags, message, capsys):
    assert command("bench", *flags) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_tune_writes_a_config_of_a_timed_set_up(capsys):
    flags = ("--draft=small", "--draft_quantize=none", "--evaluations=30", "--finalists=1")
    assert command("tune", *flags) == 0
    setup = Setup(**read_config("tuned.json"))
    assert (setup.target, setup.seed, setup.max_new_tokens) == ("big", None, Setup.max_new_tokens)
    assert capsys.readouterr().out.splitlines()[4].startswith(setup.method)
    assert command("tune", *flags) == 2


def test_every_candidate_is_spelled_as_bench_reads_it():
    space = tuning.Space(("a", "b"), ("int4",), (2, 3), (5,), (0.5,))
    setups = {Setup("big", method=tuning.spell(candidate)) for candidate in space}
    assert len(setups) == len(list(space))


@pytest.mark.filterwarnings("ignore:.*already in")
def test_weights_that_changed_in_place_are_measured_again(folder, models, monkeypatch, capsys):
    flags = "--draft=small", "--methods=draft"
    assert command("bench", *flags) == command("bench", *flags) == 0
    (old,) = (folder / "results").iterdir()
    retrained = dataclasses.replace(models["small"], table=models["big"].table)
    monkeypatch.setitem(models, "small", retrained)
    assert command("bench", *flags) == 0
    (new,) = set((folder / "results").iterdir()) - {old}
    assert re.search(r"100% of \d+ +100% of", (new / "report.txt").read_text())
    assert command("bench", *flags, f"--out={old}") == 2
    assert "measured with other weights" in capsys.readouterr().err
