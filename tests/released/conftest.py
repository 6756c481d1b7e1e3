import json
import shutil
from pathlib import Path

import pytest

from tests.released import calls

FILES = Path(__file__).parent / "files"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Each test works in its own copy of what the release wrote."""
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))
    monkeypatch.setattr("specdec.training.trainer.plot_curves", lambda *_: None)
    monkeypatch.setattr("specdec.analysis.bench.plots.draw", lambda _: {})


@pytest.fixture(scope="session")
def expected():
    """What the release computed from those files."""
    return json.loads((FILES / "expected.json").read_text())


@pytest.fixture
def model(files):
    return calls.load()


def edit_header(folder, changes):
    """As if a benchmark had begun in another environment."""
    path = Path(folder, "results.jsonl")
    header, entries = path.read_text().split("\n", 1)
    header = json.loads(header)
    header["config"] |= changes
    path.write_text(f"{json.dumps(header)}\n{entries}")
