"""Executables that are kept on disk, and the keys that they are kept under."""

import dataclasses
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import SpecdecError
from specdec.contracts import History, ModelInfo
from specdec.decoding import compiling
from specdec.methods import plugins
from specdec.storage import environment, keys, programs, store
from tests.processors.tiny import with_text

last = programs.jit(History.last, static_argnums=1)


def history(capacity=4, kind=History):
    return kind(jnp.asarray(np.arange(capacity)[None]), jnp.asarray(np.array([3])))


@pytest.fixture
def work(monkeypatch):
    """Lists each lowering and compilation of a program that is to be kept."""
    done = []

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: done.append(name) or real(*args))

    spy(programs._Program, "_lower")
    spy(programs, "_compile")
    return done


def test_a_later_launch_neither_traces_nor_compiles(work):
    for _ in range(2):
        assert last(history(), 2).tolist() == [[1, 2]]
        programs.clear()
    assert work == ["_lower", "_compile"]


@pytest.mark.slow
def test_a_program_that_asks_the_host_for_masks_is_kept(work, target):
    options = {"processors": [specdec.processors.Choice(["cat"])], "max_new_tokens": 8}
    assert specdec.generate(with_text(target), [1], **options).text == "cat"
    assert "_compile" in work
    work.clear()
    programs.clear()
    assert specdec.generate(with_text(target), [1], **options).text == "cat"
    assert work == []


def test_warming_up_leaves_rare_programs_on_the_disk(cache, work):
    def loaded():
        programs.clear()
        programs.warm_up(lambda: last(history(), 1), lambda: last(history(), 2))
        return programs.count()

    assert [loaded(), loaded()] == [2, 1]
    work.clear()
    last(history(), 2)
    assert work == []
    (cache / "programs" / programs._launch.entries[-1]).unlink()
    assert loaded() == 2


def test_programs_from_the_disk_are_dropped_when_mappings_run_short(monkeypatch):
    last(history(), 2)
    monkeypatch.setattr(compiling, "_process", compiling._Process())
    monkeypatch.setattr(compiling, "_mappings", lambda: 60_000 * programs.count())
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    assert programs.count() == 1
    compiling.make_room()
    assert programs.count() == 0


def test_other_shapes_and_static_values_get_programs_of_their_own(work):
    for capacity, count in [(4, 2), (4, 1), (5, 1)]:
        assert last(history(capacity), count).tolist() == [[1, 2][-count:]]
        programs.clear()
    assert work.count("_compile") == 3


def test_after_an_edit_it_is_traced_again_but_compiled_only_if_it_differs(work, monkeypatch):
    last(history(), 2)
    programs.clear()
    monkeypatch.setattr(keys, "code_digest", lambda: "edited")
    assert last(history(), 2).tolist() == [[1, 2]]
    assert work == ["_lower", "_compile", "_lower"]
    programs.clear()
    monkeypatch.setattr(keys, "code_digest", lambda: "edited again")
    monkeypatch.setattr(History, "window", lambda self, start, size: -self.tokens[:, :size])
    assert last(history(), 2).tolist() == [[0, -1]]


def test_the_digest_follows_sources_and_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "PACKAGE", tmp_path)
    monkeypatch.setattr(environment, "hash_code", environment.hash_code.__wrapped__)
    digests = set()
    for name, text in [("a.py", "1"), ("a.py", "2"), ("kernels.so", "1"), ("kernels.so", "2")]:
        (tmp_path / name).write_text(text)
        digests.add(keys.code_digest())
    assert len(digests) == 4


@pytest.mark.parametrize("variable", ["XLA_FLAGS", "SPECDEC_KERNELS", "JAX_ENABLE_X64"])
def test_the_environment_follows_its_variables(variable, monkeypatch):
    before = environment.compiling_environment.__wrapped__()
    monkeypatch.setenv(variable, "other")
    assert environment.compiling_environment.__wrapped__() != before


@specdec.pytree
class Mine(History):
    pass


@pytest.mark.parametrize("cause", ["class", "plugin", "edit", "switch", "tracer"])
def test_nothing_is_kept_where_a_key_might_miss_something(cause, cache, monkeypatch):
    call = jax.jit(last, static_argnums=1) if cause == "tracer" else last
    if cause == "plugin":
        monkeypatch.setattr("sys.path", [*sys.path])
        plugins.import_module("json")
    elif cause == "edit":
        monkeypatch.setattr(keys, "_launch_time", lambda: 0)
    elif cause == "switch":
        monkeypatch.setenv("SPECDEC_KEEP", "weights, timings")
    assert call(history(kind=Mine if cause == "class" else History), 2).tolist() == [[1, 2]]
    assert not cache.exists()


def test_only_plain_data_is_described(target):
    wider = dataclasses.replace(target.config, norm_eps=0.5)
    assert keys.describe(wider) != keys.describe(target.config)
    assert keys.describe(ModelInfo("one")) == keys.describe(ModelInfo("other"))
    for value in (lambda: 0, history, Mine, np.zeros(2), specdec.Stats.__init__, ModelInfo()):
        with pytest.raises(keys.NoKeyError):
            keys.describe((1, value), whole=True)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"!"])
def test_a_damaged_entry_is_made_again(damage, cache, work):
    last(history(), 2)
    for path in (cache / "programs").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        programs.clear()
        assert last(history(), 2).tolist() == [[1, 2]]
    assert work.count("_compile") == 2


def test_a_folder_that_cannot_be_written_stops_nothing(cache):
    cache.write_text("a file")
    assert last(history(), 2).tolist() == [[1, 2]]


def test_a_command_loads_what_it_used_before_it_is_asked(monkeypatch):
    programs.preload(["generate"])
    last(history(), 2)
    monkeypatch.setattr(programs, "_launch", programs._Launch())
    programs.preload(["generate"])
    (loading,) = programs._launch.preloaded.values()
    loading.result()
    monkeypatch.delattr(programs, "_load")
    assert last(history(), 2).tolist() == [[1, 2]]


def test_a_donated_argument_is_still_updated_in_place():
    append = programs.jit(History.append, donate_argnums=0)
    for _ in range(2):
        before, new = history(), jnp.asarray(np.array([[7]]))
        after = append(before, new, count=np.ones(1, np.int32))
        assert after.tokens.tolist() == [[0, 1, 2, 7]]
        assert before.tokens.is_deleted() and not new.is_deleted()
        programs.clear()


def test_the_least_recently_used_entries_give_way(cache, monkeypatch):
    monkeypatch.setitem(store._MOST_BYTES, "programs", 2500)
    for age, key in enumerate("ab"):
        store.write("programs", key, bytes(1000))
        os.utime(cache / "programs" / key, (age, age))
    store.read("programs", "a")
    store.write("programs", "c", bytes(1000))
    assert sorted(path.name for path in (cache / "programs").iterdir()) == ["a", "c"]


@pytest.mark.parametrize("text", ["weight", "none,weights", "0"])
def test_an_unknown_kind_is_refused(text, monkeypatch):
    monkeypatch.setenv("SPECDEC_KEEP", text)
    with pytest.raises(SpecdecError, match=f"SPECDEC_KEEP is '{text}'"):
        store.keeps("weights")
