"""A launcher made of parts, each of which writes its rows as JSON, as a table and as a figure."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from common import figures, tables
from common.experiment import Experiment
from common.launcher import define_parts, launch
from common.stored_results import rows_of
from common.tables import Row


@dataclasses.dataclass(frozen=True)
class Part:
    """A measurement and the layout of its figure.

    Attributes:
        measure: Gives the rows. Its name is the part's, and its docstring is the table's caption.
        x: The column that the others are plotted against.
        panels: The columns of each panel.
        by: A column whose values each get a series of their own.
    """

    measure: Callable[[Experiment], Iterable[Row]]
    x: str
    panels: Sequence[Sequence[str]]
    by: str | None = None


def launch_parts(name: str, parts: Sequence[Part]) -> None:
    """Runs the parts that `--parts` names, with the settings of configs/`name`.py."""
    named = {part.measure.__name__: part for part in parts}
    chosen = define_parts(named)

    def main(experiment: Experiment) -> None:
        for each in chosen.value:
            _run(named[each], experiment)

    launch(main, config=f"{name}.py", out=name)


def _run(part: Part, experiment: Experiment) -> None:
    name = part.measure.__name__
    print(f"## {name}\n\n{part.measure.__doc__}\n", flush=True)
    path = experiment.out / f"{name}.jsonl"
    rows = rows_of(path, experiment.settings, lambda: part.measure(experiment))
    table = tables.markdown(rows)
    print(table, flush=True)
    experiment.write_text(f"{name}.md", table)
    experiment.write_figure(f"{name}.png", figures.panels(rows, part.panels, part.x, part.by))
