"""The table, which several processes add to in turn. Importing this loads no JAX."""

import dataclasses
import json
import os
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any

QUICK_LABEL = "QUICK RUN at tiny sizes: these are not results."
OUT_OF_TIME = "**OUT OF TIME**"
_HEADER = "| Measurement | Result | Notes |\n|---|---|---|"
_FAILED = "**FAILED**"


@dataclasses.dataclass(frozen=True)
class Report:
    """Each row is at once printed, added to the table, and added with its figures to `path`."""

    path: Path

    @classmethod
    def begin(cls, folder: Path, settings: dict[str, Any]) -> "Report":
        """The files are named by the time, so that no run replaces an earlier one."""
        folder.mkdir(parents=True, exist_ok=True)
        report = cls(folder / time.strftime(f"%Y-%m-%d-%H%M%S-{os.getpid()}.jsonl"))
        with report.path.open("x") as file:
            print(json.dumps({"facts": settings}), file=file)
        report._show(f"{QUICK_LABEL}\n\n{_HEADER}" if settings["quick"] else _HEADER)
        return report

    @property
    def table(self) -> Path:
        return self.path.with_suffix(".md")

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")

    @property
    def facts(self) -> dict[str, Any]:
        """What the rows so far have left for later parts."""
        return {key: value for row in self._rows() for key, value in row["facts"].items()}

    @property
    def failures(self) -> int:
        return sum(row.get("result") in (_FAILED, OUT_OF_TIME) for row in self._rows())

    def add(self, what: str, result: str, notes: str = "", **facts: Any) -> None:
        if re.search(r"\b(nan|inf)\b", result) and not self.facts["quick"]:
            result, notes, facts = _FAILED, f"The timing gave {result}. {notes}", {}
        with self.path.open("a") as file:
            row = {"what": what, "result": result, "notes": notes, "facts": facts}
            print(json.dumps(row), file=file)
        cells = (" ".join(cell.replace("|", r"\|").split()) for cell in (what, result, notes))
        self._show(f"| {' | '.join(cells)} |")

    def fail(self, what: str, cause: str | BaseException) -> None:
        if isinstance(cause, BaseException):
            traceback.print_exception(cause, file=sys.stderr)
            cause = f"{type(cause).__name__}: {cause}"
        self.add(what, _FAILED, f"{cause:.300}")

    def _rows(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def _show(self, text: str) -> None:
        with self.table.open("a", encoding="utf-8") as file:
            print(text, file=file)
        print(text, flush=True)
