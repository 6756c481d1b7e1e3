"""These tests need eight devices, which would slow the others, so they get a process of their own.

`make test-devices` runs them all. `FLAGS="-m 'not matrix'"` leaves out the long ones, as in CI.
"""

import os

if os.environ.get("JAX_NUM_CPU_DEVICES") == "8":
    # The models are tiny, and compiling takes far longer than running.
    os.environ["XLA_FLAGS"] = (
        f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
    )
else:
    collect_ignore_glob = ["test_*.py"]
