"""Reads the benchmarks that earlier releases stored."""

import re
from collections.abc import Mapping
from typing import Any

from specdec.methods.config_files import upgraded_setup
from specdec.storage.identity import as_json

_COPIES = re.compile(r"(?<=floor=)([^,()]+), copies=\d+")
_BYTES = re.compile(r"\d+(?= bytes$)")
_ROOFLINE_BYTES = 8
_OF_BATCH = {"prefill_seconds", "first_token_seconds", "decode_seconds", "compile_seconds"}
_OF_BATCH |= {"batch_rounds", "cache_bytes"}


def upgraded_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept only the sums of a batch's answers. They become its one row."""
    if "category" not in entry:
        return entry

    def upgraded(sums: dict[str, Any]) -> dict[str, Any]:
        row = {key: value for key, value in sums.items() if key not in _OF_BATCH}
        row |= {"id": "", "category": entry["category"]}
        return {key: sums[key] for key in _OF_BATCH} | {"rows": [row], "phases": []}

    turns = [{name: upgraded(sums) for name, sums in turn.items()} for turn in entry["turns"]]
    return {key: value for key, value in entry.items() if key != "category"} | {"turns": turns}


def upgraded_header(stored: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """`stored`, without the fields that methods had in specdec 0.1 and lack in `config`."""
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
