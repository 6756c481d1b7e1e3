"""Tunix needs an older transformers than the other tests, so `make test-tunix` runs these."""

import importlib.util

if importlib.util.find_spec("tunix") is None:
    collect_ignore_glob = ["test_*.py"]
