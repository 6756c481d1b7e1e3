"""Runs each launcher's quick mode as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def launch(name, out, *flags):
    command = [sys.executable, EXPERIMENTS / f"{name}.py", f"--out={out}", *flags]
    one_device = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=one_device, check=False)


def quick(name, out):
    done = launch(name, out, "--quick")
    assert done.returncode == 0, done.stderr
    return done.stdout


def rows(out, part):
    return json.loads((out / f"{part}.jsonl").read_text().splitlines()[1])["rows"]


@pytest.mark.parametrize(
    "name", ["chen", "questions", "cllm", "cllm_spider", "early_exit", "layers"]
)
def test_a_quick_run_writes_tables_and_figures(name, tmp_path):
    quick(name, tmp_path)
    assert list(tmp_path.glob("*.png")) and list(tmp_path.glob("*.md"))


def test_the_loop_meets_leviathans_formula_and_a_second_run_only_reads(tmp_path):
    first = quick("leviathan", tmp_path)
    for row in rows(tmp_path, "table_1"):
        assert row["tokens a round"] == pytest.approx(row["tokens a round by formula"], rel=0.04)
    assert quick("leviathan", tmp_path) == first
    other = launch("leviathan", tmp_path)
    assert other.returncode and "another run" in other.stderr


def test_a_full_run_asks_for_its_prompts(tmp_path):
    done = launch("chen", tmp_path, "--parts=distribution")
    assert done.returncode and "--config.prompts=FILE" in done.stderr
