"""The folder of a benchmark or a sweep: what is written there, and how it is cleared."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specdec.analysis.bench import documents
from specdec.analysis.bench.figures import PLAIN
from specdec.analysis.bench.journal import RESUMING, Journal, peek, refuse
from specdec.analysis.bench.report import Report, Sweep, as_csv
from specdec.analysis.bench.upgrades import upgraded_header
from specdec.errors import SpecdecError
from specdec.storage.atomic import atomic_write, writing
from specdec.storage.identity import differences

RESULTS, VERSION = "results.jsonl", 2
REMEDY = "Choose another place for the output, or start again with --overwrite (overwrite=True)"
_POINTS = "temperature=*"
_PLOTS = ("speedup", "acceptance", "depth", "position", "rounds", "verification", "sweep")
_PICTURES = ("speedup", "rounds")
_WRITTEN = (
    *("report.txt", "report.csv", "report.html", "table.tex"),
    *(f"{name}.pdf" for name in _PLOTS),
    *(f"{name}.png" for name in _PICTURES),
)


def of_point(out: str, temperature: float | None, rows: Mapping[str, int]) -> Path:
    """Where a sweep keeps the benchmark of one setting."""
    ((name, size),) = rows.items()
    level = "default" if temperature is None else repr(temperature).removesuffix(".0")
    return Path(out, f"temperature={level},{name}={size}")


def check_kind(out: str, is_sweep: bool) -> None:
    """A sweep and a single benchmark would write their reports over each other's."""
    if Path(out, RESULTS).exists() if is_sweep else any(Path(out).glob(f"{_POINTS}/{RESULTS}")):
        kind = "one benchmark, and this is a sweep" if is_sweep else "a sweep, and this is none"
        raise SpecdecError(f"{out} holds {kind}. {REMEDY}.")


def check_unchanged(out: Path, known: Mapping[str, Any]) -> None:
    """Refuses another run's results by the part of a header that needs no model."""
    if stored := upgraded_header(peek(out / RESULTS), known):
        stored["methods"] = {k: x for k, x in stored.get("methods", {}).items() if k != PLAIN}
        part = {key: stored[key] for key in known if key in stored}
        refuse(out / RESULTS, differences(part, known), REMEDY)


def clear(out: str | os.PathLike[str]) -> None:
    """Deletes the files of a benchmark or a sweep, and no others."""
    with writing(out), contextlib.ExitStack() as stack:
        places = [*(x for x in Path(out).glob(_POINTS) if x.is_dir()), Path(out)]
        for path in (x / RESULTS for x in places if (x / RESULTS).exists()):
            # Opening it refuses a file that is no benchmark, or that another run is writing.
            stack.enter_context(Journal(path, peek(path), version=VERSION))
        for place in places:
            for name in (RESULTS, *_WRITTEN):
                (place / name).unlink(missing_ok=True)
        for place in places[:-1]:
            if not any(place.iterdir()):
                place.rmdir()


def save_report(shown: Report | Sweep, out: str | os.PathLike[str]) -> None:
    """Writes the tables, the figures and the page that holds them all into the folder `out`."""
    from specdec.analysis.bench import plots  # Matplotlib is slow to import.

    def write(name: str, content: str | bytes) -> None:
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        with atomic_write(Path(out, name)) as partial:
            partial.write_bytes(data)

    reports: Sequence[Report] = shown.reports if isinstance(shown, Sweep) else [shown]
    with writing(f"the report to {out}", RESUMING):
        Path(out).mkdir(parents=True, exist_ok=True)
        write("report.txt", f"{shown}\n")
        write("report.csv", as_csv(reports))
        write("table.tex", documents.latex(reports))
        figures = plots.draw(shown)
        for name, figure in figures.items():
            for form in ("pdf", "png")[: 1 + (name in _PICTURES)]:
                write(f"{name}.{form}", plots.rendered(figure, form))
        parts = [(shown, figures), *((x, plots.draw(x)) for x in reports if x is not shown)]
        drawn = [(x, {k: plots.rendered(f, "svg") for k, f in own.items()}) for x, own in parts]
        write("report.html", documents.html(drawn))
