import json

import numpy as np
import pytest

from specdec import SpecdecError
from specdec.analysis import Workload


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


ROWS = [
    {"question_id": first + n, "category": category, "turns": [f"{category} {n}", "more"]}
    for first, category in ((81, "writing"), (111, "math"), (161, "translation"), (321, "qa"))
    for n in range(5)
]


def test_samples_take_groups_in_turn_and_ignore_the_order_within_them(tmp_path):
    path = written(tmp_path / "a.jsonl", ROWS)
    two = list(Workload(path, per_category=2))
    assert [question.category for question in two] == ["mt_bench", "translation", "qa"] * 2
    assert list(Workload(path, per_category=1)) == two[:3]
    assert list(Workload(path, limit=4)) == two[:4]
    backwards = Workload(written(tmp_path / "b.jsonl", ROWS[::-1]), per_category=2)
    assert {question.id for question in backwards} == {question.id for question in two}


def test_a_category_of_the_users_own_is_not_taken_for_mt_bench(tmp_path):
    path = written(tmp_path / "a.jsonl", [{"category": "math", "prompt": "1 + 1"}])
    assert [question.category for question in Workload(path)] == ["math"]


def test_turns_are_cut_and_change_the_digest(tmp_path):
    path = written(tmp_path / "a.jsonl", ROWS)
    assert next(iter(Workload(path))).follow_ups == ["more"]
    assert next(iter(Workload(path, turns=1))).follow_ups == []
    assert Workload(path).digest != Workload(path, turns=1).digest


def test_it_takes_what_generate_takes():
    assert [question.prompt for question in Workload("one prompt")] == ["one prompt"]
    assert [question.prompt for question in Workload(np.eye(2, dtype=int))] == [[1, 0], [0, 1]]
    with pytest.raises(SpecdecError, match="no prompts"):
        Workload(iter([]))
