"""Every part of `make check-device`, at its quick size. tests/manual has the shorter tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.matrix
def test_every_part_runs(tmp_path):
    script = Path(__file__).parents[2] / "experiments" / "check_device.py"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, script, "--quick", f"--out={tmp_path}", "--minutes=30"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout
    assert all(row in done.stdout for row in ("A mixture's pass", "8 at once", "recurrent model"))
    assert done.stdout.index("over pages | Passed") < done.stdout.index("Plain decoding")
    for row in ("SET acceptance", "chain | Passed", "width 16", "int8, XLA", "graphs", "tree of 7"):
        assert row in done.stdout
