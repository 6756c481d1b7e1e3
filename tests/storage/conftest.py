import math

import jax
import pytest

from specdec.storage import keys, programs, store


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache folder, in a process that keeps everything, as `specdec generate` does."""
    if jax.device_count() > 1:
        pytest.skip("Timings and programs are kept only with one device.")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("SPECDEC_KEEP")
    monkeypatch.setattr(store, "_allowed", set())
    monkeypatch.setattr(programs, "_launch", programs._Launch())
    monkeypatch.setattr(keys, "_launch_time", lambda: math.inf)
    store.keep_all()
    return tmp_path / "specdec"
