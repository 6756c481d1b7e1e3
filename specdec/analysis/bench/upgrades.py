"""Reads the header of a benchmark that specdec 0.1 stored, whose methods had more fields."""

import re
from collections.abc import Mapping
from typing import Any

from specdec.methods.config_files import upgraded_setup
from specdec.storage.identity import as_json

_COPIES = re.compile(r"(?<=floor=)([^,()]+), copies=\d+")
_BYTES = re.compile(r"\d+(?= bytes$)")
_ROOFLINE_BYTES = 8


def upgraded_header(stored: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, with its methods described as the run with `config` would describe them."""
    if not isinstance(methods := stored.get("methods"), dict):
        return dict(stored)
    today = as_json(config["methods"])
    return {**stored, "methods": {k: _upgraded(x, today.get(k)) for k, x in methods.items()}}


def _upgraded(identity: Any, today: Any) -> Any:
    if isinstance(identity, dict) and identity != today:
        return upgraded_setup(identity)
    if not isinstance(identity, str) or identity == today:
        return identity
    # Neither `DraftTree.copies` nor `Costs.roofline` changed the tokens. The second was an array,
    # so it shows only in the size of the weights.
    identity = _COPIES.sub(r"\1", identity)
    old, new = _BYTES.search(identity), _BYTES.search(str(today))
    if "costs=" in identity and old and new and int(old[0]) == int(new[0]) + _ROOFLINE_BYTES:
        return _BYTES.sub(new[0], identity)
    return identity
