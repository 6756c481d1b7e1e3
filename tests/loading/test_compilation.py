"""The persistent compilation cache, through JAX's own reads and writes."""

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import specdec
from specdec.storage.store import cache_folder

pytestmark = pytest.mark.filterwarnings("error")  # JAX only warns of an entry that it cannot read.


@pytest.fixture
def start(tmp_path):
    """Does what a new process would, and returns the entries after it has run a program."""
    names = (
        "compilation_cache_dir compilation_cache_max_size persistent_cache_min_compile_time_secs"
    )
    before = {f"jax_{name}": jax.config.values[f"jax_{name}"] for name in names.split()}

    def run(constant, limit=-1):
        compilation_cache.reset_cache()
        jax.config.update("jax_compilation_cache_dir", None)
        jax.config.update("jax_compilation_cache_max_size", limit)
        specdec.cache_compilations(tmp_path)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        assert float(jax.jit(lambda x: x + constant)(np.float32(0))) == constant
        return set(tmp_path.glob("*-cache"))

    yield run
    compilation_cache.reset_cache()
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_torn_entry_is_written_again(start, kept):
    (entry,) = start(1)
    whole = entry.read_bytes()
    start(1)
    assert entry.read_bytes() == whole
    entry.write_bytes(whole[: int(kept * len(whole))])
    start(1)
    assert entry.stat().st_size > 0.9 * len(whole)


def test_old_entries_make_room_even_those_of_the_release(start, tmp_path):
    (first,) = start(1)
    assert jax.config.values["jax_compilation_cache_max_size"] == 2**30
    (last_use,) = tmp_path.glob("*-atime")
    last_use.unlink()  # The release had no limit, and so no such file.
    (second,) = start(2, limit=first.stat().st_size * 3 // 2)
    assert second != first


def test_a_tilde_is_the_home_folder(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    specdec.cache_compilations("~/programs")
    assert jax.config.values["jax_compilation_cache_dir"] == str(tmp_path / "programs")


def test_several_hosts_keep_programs_only_in_a_folder_of_the_users_choice(start, monkeypatch):
    def folder():
        return jax.config.values["jax_compilation_cache_dir"]

    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: None)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert start(1)
    chosen = folder()
    specdec.join_hosts("auto")
    assert folder() == chosen
    jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
    specdec.join_hosts("auto")
    assert folder() is None
    specdec.cache_compilations()
    assert folder() is None
