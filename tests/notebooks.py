"""Runs the notebooks in real kernels. `make test-notebooks` runs this; `make test` does not."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbclient
import nbformat
import pytest

CHECKOUT = Path(__file__).parents[1]
NOTEBOOKS = sorted(CHECKOUT.glob("colabs/*.ipynb"))

# What each must show, by its number.
EXPECTED = {
    "1": ["The tokens are the same.", "{'planet': ", "Same tokens as in the race: True"],
    "2": ["Same tokens from the tree: True"],
    "3": ["3 of 3 answers matched.", "Acceptance length with the head"],
    "4": ["Look for an offset of one"],
    "5": ["written by the target"],
    "6": ["Same tokens: True"],
    "7": ["Same tokens as a fresh model: True", "The trainer agrees: True"],
}


def read(path):
    return nbformat.read(path, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def install_cell(source):
    cell = code_cells(read(NOTEBOOKS[0]))[0].source
    assert cell.count('SOURCE = ".."') == 1
    return cell.replace('SOURCE = ".."', f"SOURCE = {source!r}")


def test_all_are_stored_without_outputs_and_install_alike():
    assert [path.name[0] for path in NOTEBOOKS] == list(EXPECTED)
    for path in NOTEBOOKS:
        notebook = read(path)
        nbformat.validate(notebook)
        cells = code_cells(notebook)
        assert not any(cell.outputs or cell.execution_count for cell in cells), path.name
        assert cells[0].source == code_cells(read(NOTEBOOKS[0]))[0].source, path.name
        for link in re.findall(r"\]\((\w+\.ipynb)\)", path.read_text("utf-8")):
            assert (path.parent / link).exists()


@pytest.mark.hub
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_from_top_to_bottom(path, tmp_path, monkeypatch, cache):
    monkeypatch.setenv("SPECDEC_QUICK", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache.mkdir("xla")))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))  # Hides the user's own kernels.
    notebook = read(path)
    nbclient.execute(notebook, cwd=str(tmp_path))
    nbformat.write(notebook, tmp_path / path.name)

    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    shown = [output.get("data") or {"text/plain": output.text} for output in outputs]
    text = "\n".join(each.get("text/html") or each["text/plain"] for each in shown)
    assert [each for each in EXPECTED[path.name[0]] if each not in text] == []
    assert not re.search(r"Same tokens.*False|The tokens differ|ONLY \d+ of|Reused 0 of", text)
    assert any("image/png" in each for each in shown) and any("text/html" in each for each in shown)


def test_the_install_cell_leaves_an_installed_specdec_alone(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("It called pip."))
    exec(install_cell("nowhere"), {})


def test_the_install_cell_holds_a_loaded_numpy_at_its_version(monkeypatch):
    commands, done = [], subprocess.CompletedProcess([], 0)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command) or done)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    monkeypatch.setitem(sys.modules, "numpy", SimpleNamespace(__version__="2.1.3"))
    exec(install_cell(str(CHECKOUT)), {})
    assert commands[0][-3:] == ["install", str(CHECKOUT.resolve()), "numpy==2.1.3"]


@pytest.mark.parametrize("from_url", [True, False])
def test_the_install_cell_installs(tmp_path, from_url):
    # A clone called specdec in the working folder, as on Colab, looks like a package to Python.
    clone, python = tmp_path / "specdec", tmp_path / "env" / "bin" / "python"
    subprocess.run(["git", "clone", "--quiet", CHECKOUT, clone], check=True)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    # tests/installing.py covers the kernels.
    lean = os.environ | {"PIP_NO_DEPS": "1", "CC": "missing", "CXX": "missing", "PYTHONPATH": ""}

    def run(source):
        program = f"{install_cell(source)}\nprint(find_spec('specdec').origin)"
        command = [python, "-c", program]
        return subprocess.run(command, cwd=tmp_path, env=lean, capture_output=True, text=True)

    assert "Set SOURCE" in run("env").stderr
    assert "pip could not install" in run((tmp_path / "missing").as_uri()).stderr
    done = run(clone.as_uri() if from_url else "specdec")
    assert Path(done.stdout.strip()).is_relative_to(tmp_path / "env"), done.stderr
