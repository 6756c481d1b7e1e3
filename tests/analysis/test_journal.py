import hashlib

import pytest

from specdec import SpecdecError
from specdec.analysis.bench.journal import Journal, environment


def test_a_kill_at_any_byte_loses_only_the_torn_line(tmp_path):
    path, entries = tmp_path / "results.jsonl", [{"n": 0}, {"n": 1}]
    with Journal(path, {"seed": (1, 2)}) as journal:
        for entry in entries:
            journal.append(entry)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        with Journal(path, {"seed": (1, 2)}) as journal:
            kept = list(journal)
            assert len(kept) == max(whole[:size].count(b"\n") - 1, 0)
            for entry in entries[len(kept) :]:
                journal.append(entry)
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 1, "config": {"seed": 2}}\n{"torn', "seed was 2 and is now 1"),
        ('{"version": 9, "config": {"seed": 1}}\n', "version 1"),
        ("my notes", "does not hold results"),
    ],
)
def test_other_files_are_refused_and_left_alone(tmp_path, content, message):
    path = tmp_path / "results.jsonl"
    path.write_text(content)
    with pytest.raises(SpecdecError, match=message):
        Journal(path, {"seed": 1})
    assert path.read_text() == content


def test_two_runs_cannot_write_at_once(tmp_path):
    with Journal(tmp_path / "a", {}), pytest.raises(SpecdecError, match="Another run"):
        Journal(tmp_path / "a", {})


def test_a_damaged_line_is_named(tmp_path):
    (tmp_path / "a").write_text('{"version": 1, "config": {}}\nnonsense\n')
    with Journal(tmp_path / "a", {}) as journal, pytest.raises(SpecdecError, match="line 2"):
        list(journal)


def test_the_digest_of_the_code_covers_some_files():
    assert not hashlib.sha256().hexdigest().startswith(environment()["specdec code"])
