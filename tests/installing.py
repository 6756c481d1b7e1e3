"""Real installs, which compile the kernels. `make test-install` runs them; `make test` does not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import write_checkpoint, write_tokenizer

CHECKOUT = Path(__file__).parents[1]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def wheel_from_the_sdist(folder):
    call(sys.executable, "-m", "build", "--outdir", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize(
    ("source", "has_compiler"), [(wheel_from_the_sdist, True), (git_url, True), (git_url, False)]
)
def test_the_command_works_outside_the_checkout(tmp_path, source, has_compiler):
    site, model = tmp_path / "site", write_tokenizer(write_checkpoint(tmp_path / "model"))
    building = os.environ | ({} if has_compiler else {"CC": "missing", "CXX": "missing"})
    install = ["pip", "install", "--no-deps", "--no-cache-dir", "--target", site, source(tmp_path)]
    call(sys.executable, "-m", *install, env=building)

    paths = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path)}
    outside = dict(cwd=tmp_path, env=os.environ | paths)
    found = call(sys.executable, "-c", "import specdec; print(specdec.__file__)", **outside)
    assert Path(found.stdout.strip()).is_relative_to(site)
    flags = [f"--target={model}", "--prompt=a", "--method=plain", "--max_new_tokens=3", "--json"]
    done = call(site / "bin" / "specdec", "generate", *flags, **outside)
    assert json.loads(done.stdout)["tokens"]
    assert done.stderr.count("slower") == (0 if has_compiler else 1)
