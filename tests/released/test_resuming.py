"""What the release left unfinished resumes, and what it trained computes the same.

Each of these tests compiles a decoding loop or a probe.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from specdec import SpecdecError, drafters
from specdec.analysis.probes import Probe
from specdec.cli.main import main
from specdec.storage.environment import environment
from tests.checkpoints import edit_json
from tests.released import calls
from tests.released.conftest import edit_header

pytestmark = pytest.mark.slow


def assert_covers(current, released):
    """Every key that the release wrote is still there, with its value."""
    for key, value in released.items():
        if isinstance(value, dict):
            assert_covers(current[key], value)
        else:
            assert current[key] == (pytest.approx(value, abs=1e-4) if key == "logprobs" else value)


def test_a_tuned_model_gives_the_released_logprobs(expected):
    result = calls.generate(calls.load("tuned"))
    assert result.logprobs == pytest.approx(expected["tuned logprobs"], abs=1e-4)


@pytest.mark.parametrize(("kind", "make"), [("medusa", drafters.Medusa), ("eagle", drafters.Eagle)])
def test_heads_draft_for_their_target(model, expected, kind, make):
    result, released = calls.generate(model, make(calls.load(kind))), expected["drafted"][kind]
    assert result.tokens == released["tokens"]
    assert result.stats.drafted > 0
    assert result.stats.from_drafter == released["stats"]["from_drafter"]


def test_exit_heads_read_a_layer_as_they_did(model, expected):
    closeness = Probe(model, calls.EXAMPLES[:2]).lens(calls.load("exit"))[1]
    assert vars(closeness) == pytest.approx(expected["lens"], rel=1e-3)


def test_trajectories_resume(model, expected):
    Path("trajectories/from-0000008.json").unlink()
    edit_json(Path("trajectories/specdec.json"), finished=False)
    reports = []
    found = calls.collect(model, progress=reports.append)
    assert [report.done for report in reports] == [10]
    assert calls.summary(found) == expected["trajectories"]


def test_a_recording_resumes(model):
    released = calls.record(model)
    Path("recording/1.safetensors").rename("recording/.partial")
    edit_json(Path("recording/specdec.json"), finished=False)
    resumed = calls.record(model)
    np.testing.assert_array_equal(resumed.tokens, released.tokens)
    np.testing.assert_allclose(resumed.states, released.states, atol=4e-3)


@pytest.mark.filterwarnings("ignore:.*already in")
def test_a_benchmark_resumes_under_new_code_but_not_on_another_machine(model):
    path, here = Path("bench-unfinished/results.jsonl"), environment()
    code = here.pop("specdec code")
    edit_header(path.parent, here | {"processor": "another"})
    before = path.read_bytes()
    with pytest.warns(UserWarning), pytest.raises(SpecdecError, match="processor was 'another'"):
        calls.benchmark(model, path.parent)
    assert path.read_bytes() == before

    edit_header(path.parent, here)
    before = path.read_bytes()
    with pytest.warns(UserWarning, match="specdec code was"):
        report = calls.benchmark(model, path.parent)
    assert (report.overall["lookup"].answers, report.overall["lookup"].matched) == (2, 2)
    assert path.read_bytes().startswith(before)
    last = json.loads(path.read_text().splitlines()[-1])
    assert (last["batch"], last["specdec code"]) == (1, code)


def test_a_config_gives_the_released_json(capsys):
    assert main(["generate", "--config=setup.json", "--prompt=one and two", "--json"]) == 0
    assert_covers(json.loads(capsys.readouterr().out), json.loads(Path("result.json").read_text()))
