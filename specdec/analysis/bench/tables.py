"""Tables and paragraphs, as text and as HTML."""

import abc
import io
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from specdec.io.escaping import for_terminal
from specdec.text import markup

READING = "Speeds exclude prefill and compilation. In brackets: 95% intervals."
_WIDTH = 100


class Printable(abc.ABC):
    """A result that prints as text, and displays as HTML in a notebook."""

    @abc.abstractmethod
    def _blocks(self) -> tuple[Table | str, ...]:
        """Its tables and paragraphs."""

    def __str__(self) -> str:
        return render(*self._blocks())

    def _repr_html_(self) -> str:
        return self._page()._repr_html_()

    def _page(self) -> markup.Html:
        return markup.page(
            *(x if isinstance(x, str) else markup.table(*cells(x)) for x in self._blocks())
        )


def cells(grid: Table) -> tuple[list[str], list[tuple[str, ...]], list[str]]:
    """Its header, its rows, and the side that each column keeps to."""
    rows = list(zip(*(map(str, column.cells) for column in grid.columns), strict=True))
    return [str(x.header) for x in grid.columns], rows, [x.justify for x in grid.columns]


def render(*blocks: Table | str) -> str:
    """Tables and wrapped paragraphs, with blank lines between them."""
    shown = []
    for block in blocks:
        buffer = io.StringIO()
        console = Console(file=buffer, width=_WIDTH, color_system=None, force_jupyter=False)
        console.print(Text(for_terminal(block)) if isinstance(block, str) else block)
        shown.append("\n".join(line.rstrip() for line in buffer.getvalue().splitlines()))
    return "\n\n".join(shown)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> Table:
    """The first `labels` columns hold names, and the others figures."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, title in enumerate(header):
        side: Any = "left" if column < labels else "right"
        grid.add_column(Text(for_terminal(title)), justify=side, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(for_terminal(cell)) for cell in row))
    return grid
