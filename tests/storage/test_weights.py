"""Converted weights, kept from one launch to the next."""

import collections
import errno
import os
import shutil
import sys
import threading
import time

import filelock
import jax
import numpy as np
import pytest

import specdec
from specdec.checkpoints import loading
from specdec.methods import plugins
from specdec.storage import kept_weights, keys, offload, store
from tests.checkpoints import edit_tensors, write_checkpoint

Usage = collections.namedtuple("Usage", "free")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def is_converted(monkeypatch):
    """Loads a model, checks its weights, and says whether they had to be converted."""
    monkeypatch.setattr(kept_weights, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(kept_weights, "_SPARE_BYTES", 1000)
    monkeypatch.setattr(offload, "_BLOCK", 10_000)
    calls, read = [], loading.read_weights
    monkeypatch.setattr(loading, "read_weights", lambda *args: calls.append(1) or read(*args))

    def load(folder, **settings):
        with monkeypatch.context() as patch:
            patch.setattr(store, "_allowed", set())
            expected = specdec.load(folder, **settings)
        calls.clear()
        model = specdec.load(folder, **settings)
        for thread in threading.enumerate():
            if thread.name == "specdec-weights":
                thread.join()
        jax.tree.map(np.testing.assert_array_equal, model.params, expected.params)
        return bool(calls)

    return load


@pytest.mark.parametrize("settings", [{}, {"quantize": "int4"}, {"native": False}])
def test_weights_are_converted_once(settings, is_converted, original):
    assert is_converted(original, **settings)
    assert not is_converted(original, **settings)


@pytest.mark.parametrize("change", ["checkpoint", "code", "content", "truncated"])
def test_a_stale_or_damaged_copy_is_replaced(
    change, is_converted, original, cache, tmp_path, monkeypatch
):
    folder = shutil.copytree(original, tmp_path / "model")
    is_converted(folder)
    (path,) = cache.glob("weights/*.weights")
    if change == "checkpoint":
        edit_tensors(folder, lambda tensors: {k: -x for k, x in tensors.items()})
    elif change == "code":
        monkeypatch.setattr(keys, "code_digest", lambda *folders: "edited")
    elif change == "truncated":
        os.truncate(path, 5000)
    else:
        with path.open("r+b") as file:
            file.seek(5000)
            file.write(b"\xff\xfe\xfd")
    assert is_converted(folder) and not is_converted(folder)
    assert list(cache.glob("weights/*.weights")) == [path]


def test_a_plugin_may_change_the_conversion_so_it_gets_no_copy(is_converted, original, monkeypatch):
    is_converted(original)
    monkeypatch.setattr("sys.path", [*sys.path])
    plugins.import_module("json")
    assert is_converted(original)


def test_a_checkpoint_that_changes_while_it_loads_is_not_kept(
    is_converted, original, cache, tmp_path, monkeypatch
):
    folder, read_info = shutil.copytree(original, tmp_path / "model"), loading.read_info

    def edit(*args):
        time.sleep(0.02)  # A file system's clock is coarse.
        (folder / "config.json").touch()
        return read_info(*args)

    monkeypatch.setattr(loading, "read_info", edit)
    assert is_converted(folder) and not cache.exists()


def test_the_least_recently_used_copy_gives_way(
    is_converted, original, cache, tmp_path, monkeypatch
):
    first, second, third = (shutil.copytree(original, tmp_path / name) for name in "abc")
    is_converted(first)
    (path,) = cache.glob("weights/*.weights")
    monkeypatch.setenv("SPECDEC_WEIGHTS_GB", str(2.5 * path.stat().st_size / 1e9))
    is_converted(second)
    for stamp in cache.glob("weights/*.checked"):
        os.utime(stamp, (0, 0))
    assert not is_converted(first) and is_converted(third)
    assert not is_converted(first) and not is_converted(third)
    assert len(list(cache.glob("weights/*.weights"))) == 2


@pytest.mark.parametrize("cause", ["limit", "little room", "full", "no folder"])
def test_a_copy_that_cannot_be_kept_stops_nothing(
    cause, is_converted, original, cache, monkeypatch
):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if cause == "limit":
        monkeypatch.setenv("SPECDEC_WEIGHTS_GB", "0.00001")
    elif cause == "little room":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: Usage(10**9))
        monkeypatch.setattr(kept_weights, "_SPARE_BYTES", 10**9)
    elif cause == "full":
        monkeypatch.setattr(os, "fsync", fsync)
    else:
        cache.write_text("a file")
    assert is_converted(original) and is_converted(original)
    assert [path for path in cache.glob("weights/*") if path.suffix != ".lock"] == []


def test_a_read_only_copy_is_used(is_converted, original, cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    is_converted(original)
    next(cache.glob("weights/*.checked")).unlink()
    monkeypatch.setattr(os, "utime", refuse)
    assert not is_converted(original)


def test_a_launch_does_not_wait_for_another_that_is_writing(is_converted, original, cache):
    is_converted(original)
    (path,) = cache.glob("weights/*.weights")
    path.unlink()
    with filelock.FileLock(path.with_suffix(".lock")):
        assert is_converted(original)
    assert not path.exists()


@pytest.mark.parametrize("text", ["20GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(text, original, monkeypatch):
    monkeypatch.setenv("SPECDEC_WEIGHTS_GB", text)
    with pytest.raises(specdec.SpecdecError, match=f"SPECDEC_WEIGHTS_GB is '{text}'"):
        specdec.load(original)
