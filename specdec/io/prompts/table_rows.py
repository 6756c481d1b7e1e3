"""Finds the header of a CSV file and streams the rows below it."""

import csv
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from specdec.io.prompts.fields import CATEGORY_FIELD, ID_FIELDS, Fields, plain_name
from specdec.io.prompts.source import LONGEST_RECORD, TOO_LONG, Piece, Source

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_LONGEST_HEADER = 2**14


@dataclasses.dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    is_padded: bool
    known: int
    """How many of the names are those of a prompt, an id or a category."""
    leads: bool
    """Whether the first column is a wanted one."""


def find_header(head: Sequence[Piece], wanted: Sequence[str]) -> Header | None:
    """Of the lines that name a wanted column, the first with the most known names."""
    required = set(map(plain_name, wanted))
    known = required | {*ID_FIELDS, CATEGORY_FIELD}
    best, most = None, 0
    for line, text in head:
        if len(text) > _LONGEST_HEADER:
            continue
        for delimiter in _DELIMITERS:
            names = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            plain = set(map(plain_name, names))
            if plain & required and len(plain & known) > most:
                # In a single column, commas can only be part of the text.
                chosen = delimiter if len(names) > 1 else _NO_DELIMITER
                most = len(plain & known)
                leads = plain_name(names[0]) in required
                best = Header(line, names, chosen, f"{chosen} " in text, most, leads)
    return best


def table_rows(
    source: Source, pieces: Iterable[Piece], header: Header
) -> Iterator[tuple[int, Fields]]:
    start, size = header.line + 1, 0

    def body() -> Iterator[str]:
        nonlocal size
        for line, text in source.lines(pieces):
            size += len(text)
            if size > LONGEST_RECORD:
                raise source.error(start, f"{TOO_LONG}, or close its quotation mark")
            if line > header.line:
                yield text

    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    rows = csv.reader(
        body(), delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True
    )
    width = max(column for column, name in enumerate(header.names, 1) if name.strip())
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(header.names) :]):
                raise source.error(
                    start,
                    f"the row has {len(cells)} cells and the header {len(header.names)}. "
                    f"Put quotation marks around text that contains {header.delimiter!r}",
                )
            if any(cell.strip() for cell in cells) and cells[:width] != header.names[:width]:
                # Nothing tells which cell is missing, unless the prompt stands alone.
                if len(cells) < width and not (len(cells) == 1 and header.leads):
                    raise source.error(
                        start,
                        f"the row has {len(cells)} cells and the header {width}. Write a "
                        f"{header.delimiter!r} for each empty cell too",
                    )
                cells += [""] * (width - len(cells))
                yield start, Fields([*zip(header.names, cells, strict=False)], from_table=True)
            start, size = header.line + rows.line_num + 1, 0
    except csv.Error as error:
        problem = f"invalid CSV ({error}). Close each quoted cell, and double the quotes inside it"
        raise source.error(start, problem) from error
