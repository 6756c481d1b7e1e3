import os
import shutil

import jax
import numpy as np
import psutil
import pytest

from specdec import SpecdecError, load
from specdec.checkpoints.tensors import StoredTensor
from specdec.storage import memory
from tests.checkpoints import edit_tensors, write_checkpoint
from tests.models.passes import TOKENS, full_pass


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"))


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, first.params, second.params)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"quantize": "int16"},
        {"quantize": "int4"},
        {"native": False, "dtype": "bfloat16", "quantize": "int8"},
    ],
)
def test_the_weights_are_the_same_and_lie_in_the_file(original, tmp_path, settings):
    model = load(original, offload=tmp_path, **settings)
    assert_same_weights(model, load(original, **settings))
    if not psutil.LINUX:
        return
    (region,) = (m for m in psutil.Process().memory_maps(False) if m.path.startswith(str(tmp_path)))
    start, end = (int(address, 16) for address in region.addr.split("-"))
    assert all(start <= leaf.unsafe_buffer_pointer() < end for leaf in jax.tree.leaves(model))


def test_a_model_larger_than_memory_runs_and_then_loads_at_once(original, tmp_path, monkeypatch):
    expected = full_pass(load(original), TOKENS)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(memory, "cgroup_headroom", lambda: [1])
    load(original, offload=True)
    monkeypatch.delattr(StoredTensor, "read")
    monkeypatch.delattr("zlib.crc32")
    np.testing.assert_array_equal(full_pass(load(original, offload=True), TOKENS), expected)
    assert len(list(tmp_path.glob("specdec/offload/*.weights"))) == 1


@pytest.mark.parametrize("damage", ["version", "content", "truncated", "empty"])
def test_a_damaged_file_is_rebuilt(original, tmp_path, damage):
    load(original, offload=tmp_path)
    (path,) = tmp_path.glob("*.weights")
    sound = path.read_bytes()
    if damage in ("truncated", "empty"):
        os.truncate(path, 5000 if damage == "truncated" else 0)
    else:
        with path.open("r+b") as file:
            file.seek(8 if damage == "version" else len(sound) // 2)
            file.write(b"\xff\xfe\xfd")
    load(original, offload=tmp_path)
    assert path.read_bytes() == sound


def test_a_changed_checkpoint_replaces_the_file_and_spares_loaded_models(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "model")
    before = load(folder, offload=tmp_path)
    edit_tensors(folder, lambda tensors: {name: 2 * x for name, x in tensors.items()})
    assert_same_weights(load(folder, offload=tmp_path), load(folder))
    assert_same_weights(before, load(original))
    assert len(list(tmp_path.glob("*.weights"))) == 1


def test_a_failed_write_leaves_no_file(original, tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(SpecdecError, match=r"No space left.*writable folder"):
        load(original, offload=tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}


@pytest.mark.parametrize("offload", [1, None, ""])
def test_other_values_are_refused(original, offload):
    with pytest.raises(SpecdecError, match="offload must be"):
        load(original, offload=offload)
