import os
import subprocess
import sys
from pathlib import Path


def test_the_short_checks_on_eight_devices():
    tests = Path(__file__).parent
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not matrix", tests / "devices"],
        cwd=tests.parent,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
