"""Whole launches of `specdec generate`, with what earlier ones have kept."""

import json
import os
import subprocess
import sys

import pytest

from specdec.cli.main import _without_prompts
from tests.checkpoints import write_checkpoint, write_tokenizer


@pytest.mark.slow
def test_a_second_launch_gives_the_same_answer_without_lowering_a_program(tmp_path):
    folder = write_tokenizer(write_checkpoint(tmp_path / "model"))
    flags = [f"--target={folder}", "--prompt=hello", "--max_new_tokens=12", "--method=lookup"]
    flags += ["--temperature=1", "--seed=1", "--json"]

    def launch(**variables):
        command = [sys.executable, "-m", "specdec", "generate", *flags]
        environment = os.environ | {"JAX_LOG_COMPILES": "1"} | variables
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return json.loads(done.stdout), done.stderr

    (first, cold), (second, warm) = launch(), launch()
    assert first == second == launch(SPECDEC_KEEP="none")[0]
    assert "Compiling jit(kept_" in cold
    assert "Compiling jit(" not in warm


def test_launches_that_differ_in_their_prompts_count_as_the_same():
    words = ["generate", "--prompt", "Why?", "--target", "m", "--seed=1", "--json", "--prompts=f"]
    assert _without_prompts(words) == ["generate", "--target", "m", "--json"]
