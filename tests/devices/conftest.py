"""These tests need eight devices, which would slow the others, so they get a process of their own.

`make test-devices` runs them all. `FLAGS="-m 'not matrix'"` leaves out the long ones, as in CI.
"""

import os

if os.environ.get("JAX_NUM_CPU_DEVICES") != "8":
    collect_ignore_glob = ["test_*.py"]
