"""The package imports its modules only when they are used."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import specdec


def test_the_list_of_commands_needs_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "specdec", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "generate" in done.stdout
    assert "specdec.cli.main" in imported
    assert not {"jax", "numpy"} & imported


def test_each_name_is_what_type_checkers_take_it_for():
    tree = ast.parse(Path(specdec.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    homes = {x.name: node.module for node in imports for x in node.names if node.module != "typing"}
    assert sorted(homes) == sorted(specdec.__all__)
    for name, home in homes.items():
        assert getattr(specdec, name) is getattr(importlib.import_module(home), name)
    assert set(homes) <= set(dir(specdec))


@pytest.mark.parametrize("name", ["generat", "__main__", "checkpoints.hub"])
def test_an_unknown_name_is_an_attribute_error(name):
    assert not hasattr(specdec, name)
