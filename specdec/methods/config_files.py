"""Reads the config file of a set-up or of a training recipe."""

import dataclasses
import json
import os
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.io.files import read_given
from specdec.methods import plugins
from specdec.methods.setups import SETUP_VERSION, Setup


def read_config(path: str | os.PathLike[str], record: type = Setup) -> dict[str, Any]:
    """Fields of `record` from JSON, or from a Python file with an ml_collections `get_config`."""
    text = None if Path(path).suffix == ".py" else read_given("config", path)
    try:
        if text is None:
            plugins.search_current_directory()
            values = runpy.run_path(os.path.expanduser(path))["get_config"]().to_dict()
        else:
            values = json.loads(text)
    except Exception as error:  # A Python config can raise anything.
        raise SpecdecError(
            f"Cannot read the config {path}: {type(error).__name__}: {error}. It must be a JSON "
            "object, or a .py file whose get_config() returns a ConfigDict."
        ) from error
    if not isinstance(values, Mapping):
        raise SpecdecError(f"The config {path} must hold one JSON object, with flags as its keys.")
    values = dict(values)
    if (version := values.pop("version", SETUP_VERSION)) != SETUP_VERSION:
        raise SpecdecError(
            f"The config {path} has version {version!r:.20}, but this specdec reads version "
            f"{SETUP_VERSION}. Upgrade specdec."
        )
    values = upgraded_setup(values) if record is Setup else values
    plugins.check_keys(f"The config {path}", values, [f.name for f in dataclasses.fields(record)])
    return values


def upgraded_setup(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored set-up without the setting `copies`, which never had an effect."""
    values = dict(stored)
    if isinstance(method := values.get("method"), str):
        values["method"] = re.sub(r"^(tree\b.*):copies=\d+", r"\1", method)
    return values
