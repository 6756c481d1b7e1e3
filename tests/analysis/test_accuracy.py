import csv
import json

import pytest

import specdec
from specdec import drafters, verifiers
from specdec.analysis import Contestant, Workload, benchmark
from specdec.analysis.bench.accuracy import is_correct
from specdec.io.prompts import read_prompts

pytestmark = pytest.mark.usefixtures("made_up_passes")

PROMPTS = ["abc", "lkj", "ffa"]


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("9 * 2 = 18\n#### 1,800", "So she makes $1800.", "1,800 or 18"),
        ("-2.50", "It is -2.5", "2.5"),
        ("SELECT count(*) FROM a", "```sql\nselect COUNT( * ) from a;\n```", "SELECT * FROM a"),
        ("New  York", " new york.\n", "New York City"),
        ("#### Notes", "#### notes", "4"),
    ],
)
def test_the_reference_picks_the_rule(reference, right, wrong):
    assert is_correct(right, reference)
    assert not is_correct(wrong, reference)


def write(path, answers):
    rows = ({"prompt": prompt, "answer": x} for prompt, x in zip(PROMPTS, answers, strict=True))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_answers_are_read_and_leave_the_digest_alone(tmp_path):
    path = write(tmp_path / "in.jsonl", [0, ["a", 2.5, " "], {"value": "b"}])
    assert [record.answers for record in read_prompts(path)] == [("0",), ("a", "2.5"), ()]
    assert Workload(path).digest == Workload(PROMPTS).digest


@pytest.mark.filterwarnings("ignore:.*already in")
def test_accuracy_stands_beside_speed(models, tmp_path):
    def run(answers, out):
        drafter = drafters.DraftModel(models["small"], length=3)
        methods = {"loose": Contestant(drafter, verifiers.Threshold(1e-6))}
        path = write(tmp_path / "in.jsonl", answers)
        return benchmark(models["big"], methods, path, max_new_tokens=24, out=tmp_path / out)

    texts = [
        x.text for x in specdec.generate(models["big"], PROMPTS, max_new_tokens=24, batch_size=1)
    ]
    answers = [["x", texts[0]], texts[1].upper(), "x"]
    report = run(answers, "judged")
    plain, loose = report.overall["plain"], report.overall["loose"]
    assert (plain.judged, plain.correct, loose.judged) == (3, 2, 3)
    assert loose.accuracy < plain.accuracy
    assert "66.7% of 3" in str(report)
    with open(tmp_path / "judged" / "report.csv") as file:
        assert [row["correct"] for row in csv.DictReader(file)] == ["2", str(loose.correct)]
    with pytest.raises(specdec.SpecdecError, match="judged by other answers"):
        run([*answers[:2], "y"], "judged")

    # Results from before there was any accuracy lack these keys, and still open.
    path = tmp_path / "judged" / "results.jsonl"

    def released(entry):
        return {
            k: v for k, v in entry.items() if k not in ("references", "judged", "correct", "cut")
        }

    lines = (json.loads(line, object_hook=released) for line in path.read_text().splitlines())
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    report = run(answers, "judged")
    assert report.overall["plain"].accuracy is None
    assert "accuracy" not in str(report)


def test_the_default_limit_cuts_no_answer_that_is_judged(models, tmp_path):
    path, model = write(tmp_path / "in.jsonl", [1, 2, 3]), models["big"]
    report = benchmark(model, {}, path, eos_ids=(), batch_size=2)
    plain = report.overall["plain"]
    assert report.config["max_new_tokens"] == 1024
    assert (plain.judged, plain.cut, plain.accuracy) == (0, 3, None)
    assert "(3 cut off)" in str(report)
