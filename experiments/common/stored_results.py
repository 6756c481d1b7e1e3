"""Keeps a part's rows, and reads those of an earlier run or an earlier version."""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from common.tables import Row
from specdec.analysis.bench.journal import Journal
from specdec.storage.environment import environment

_RENAMED_COLUMNS = {
    "acceptance": "acceptance rate",
    "arithmetic": "relative operations",
    "arithmetic by formula": "relative operations by formula",
    "by the formula": "predicted by the paper",
    "choices": "branching factor",
    "draft step": "cost coefficient",
    "guesses kept": "fraction accepted",
    "left out": "skipped",
    "length": "draft length",
    "loops": "repetitive answers",
    "ms a round": "ms per round",
    "needs acceptance": "break-even acceptance rate",
    "own choice": "top-1 agreement",
    "rule": "verifier",
    "tokens a round": "acceptance length",
    "tokens a round by formula": "acceptance length by formula",
    "tokens a second": "tokens/s",
    "with checking priced": "predicted with verification cost",
}
"""The column names that specdec 0.1.0 stored, and today's."""


def rows_of(
    path: Path, settings: Mapping[str, Any], measure: Callable[[], Iterable[Row]]
) -> list[Row]:
    """The rows in `path`, which are measured if it has none. Other settings' are refused."""
    # The entry `quick` decides nothing: a quick run has copied its values to the other entries.
    config = {name: value for name, value in settings.items() if name != "quick"} | environment()
    with Journal(path, config, _still_known) as journal:
        if any(journal):
            print(f"{path} is finished. Delete it to measure again.", file=sys.stderr)
        else:
            journal.append({"rows": list(measure())})
        (rows,) = (entry["rows"] for entry in journal)
    return [{_RENAMED_COLUMNS.get(key, key): value for key, value in row.items()} for row in rows]


def _still_known(stored: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name in config}
