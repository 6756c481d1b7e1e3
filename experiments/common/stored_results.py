"""Opens the results of an earlier run, also those that an earlier version wrote."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from specdec.analysis.bench.journal import Journal
from specdec.storage.environment import environment

RENAMED_COLUMNS = {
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


def open_results(
    path: Path,
    settings: Mapping[str, Any],
    is_finished: Callable[[Journal], bool],
    versions: Mapping[str, str] | None = None,
) -> Journal:
    """The journal of a run with these `settings`. One with other settings is refused.

    A finished run is read wherever it was measured. An unfinished one continues only with the same
    machine, code and `versions` of other libraries, so that its timings can be compared.
    """
    conditions, stored = environment() | dict(versions or {}), _header(path)
    # The entry `quick` decides nothing: a quick run has copied its values to the other entries.
    settings = {name: value for name, value in settings.items() if name != "quick"}
    settings |= {name: value for name, value in stored.items() if name == "quick"}
    if stored:
        with contextlib.ExitStack() as stack:
            earlier = {name: stored.get(name) for name in conditions}
            journal = stack.enter_context(Journal(path, settings | earlier))
            if is_finished(journal):
                changed = [name for name in conditions if conditions[name] != earlier[name]]
                since = f" Changed since then: {', '.join(changed)}." if changed else ""
                print(f"{path} is finished. Delete it to measure again.{since}", file=sys.stderr)
                stack.pop_all()
                return journal
    return Journal(path, settings | conditions)


def _header(path: Path) -> dict[str, Any]:
    """Empty for a missing or damaged file, which `Journal` then creates or explains."""
    try:
        with path.open("rb") as file:
            return dict(json.loads(file.readline())["config"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
