import csv
import dataclasses
import functools
import json
import os

import pytest

from specdec.analysis.tuner import tuning
from specdec.cli import bench
from specdec.cli.main import main
from specdec.methods.config_files import read_config
from specdec.methods.setups import Setup

CATEGORY = "=1+$\\frac{$\x1b[31m[/bold]"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, loader):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "load", loader)
    monkeypatch.setattr(tuning, "tune", functools.partial(tuning.tune, loader=loader))
    rows = [{"prompt": "abc", "category": CATEGORY}, {"prompt": "lkj", "category": "b"}]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    (tmp_path / "hot.json").write_text('{"method": "lookup", "temperature": 1}')
    return tmp_path


def command(name, *flags):
    return main([name, "--target=big", "--prompts=in.json", "--max_new_tokens=16", *flags])


def test_bench_writes_its_files_and_keeps_text_as_text(folder, capsys):
    assert command("bench", "--draft=middle,small", "--methods=draft:length=3,lookup") == 0
    shown = capsys.readouterr()
    assert "DraftModel(model=small" in shown.err and "length=3" in shown.err
    assert "Verdict:" in shown.out and "\x1b" not in shown.out
    (out,) = (folder / "results").iterdir()
    with open(out / "report.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["category"] for row in rows} == {"", "b", "'=1+$\\frac{$\\x1b[31m[/bold]"}
    assert [row["matched"] for row in rows[:3]] == ["2"] * 3
    assert (out / "speedup.png").read_bytes().startswith(b"\x89PNG")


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
    assert "100% 100%" in (new / "report.txt").read_text()
    assert command("bench", *flags, f"--out={old}") == 2
    assert "measured with other weights" in capsys.readouterr().err
