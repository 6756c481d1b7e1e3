"""Decides a file's format and streams its records.

Naming a field says that any file holds JSON or CSV. Without one, a text file is read as records
only if its first line is a whole JSON record with a prompt, or a tab-separated header. Standard
input and other names are text unless they start with a JSON object or array, or with a header such
as `id,prompt`.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from specdec.errors import SpecdecError
from specdec.io.prompts.fields import Fields, alternatives, plain_name
from specdec.io.prompts.json_rows import json_lines, json_values
from specdec.io.prompts.parquet_rows import parquet_rows
from specdec.io.prompts.source import Piece, Source
from specdec.io.prompts.table_rows import Header, find_header, table_rows

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
_TEXT_SUFFIXES = (".txt", ".text", ".md")

_HEAD_LINES = 30
_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\[\s*)?(\{\s*"|"))')
_WRAPPERS = ("data", "prompts", "questions", "examples", "items", "records", "rows", "requests")


def wanted_fields(field: str | None, defaults: Sequence[str]) -> Sequence[str]:
    if field is not None and not (isinstance(field, str) and field.strip()):
        raise SpecdecError(f"field must be the name of a key or a column, not {field!r:.60}.")
    return defaults if field is None else (field,)


def read_rows(
    source: Source, wanted: Sequence[str], *, is_named: bool
) -> Iterator[tuple[int, Any]]:
    """Each record with its first line: `Fields`, a line of text, or any other JSON value.

    `is_named` says that the caller chose the `wanted` fields, so the file cannot be plain text.
    """
    if source.is_parquet:
        yield from parquet_rows(source)
        return
    pieces: Iterator[Piece] = itertools.dropwhile(lambda p: not p[1].strip(), source.pieces())
    head = _head(source, pieces, wanted, is_named)
    if not head:
        return
    pieces, start = itertools.chain(head, pieces), "".join(text for _, text in head).lstrip()
    is_table = is_named or source.suffix in TABLE_SUFFIXES
    is_text = not is_named and source.suffix in _TEXT_SUFFIXES
    if source.suffix in JSON_SUFFIXES or _is_json(start, wanted, is_text):
        for line, value in (json_lines if _is_json_lines(start) else json_values)(source, pieces):
            yield from ((line, row) for row in _unwrapped(value, wanted))
    elif (header := find_header(head, wanted)) and (is_table or _is_table(header, head, is_text)):
        yield from table_rows(source, pieces, header)
    elif is_table:
        raise source.error(
            head[0][0],
            f"found no header with {alternatives(wanted)} in the first {_HEAD_LINES} lines, which "
            f"start with {head[0][1].strip()!r:.200}. Add one, or name a column with the `field` "
            "option",
        )
    else:
        for line, text in source.lines(pieces):
            is_unseen = head[-1][0] < line < head[0][0] + _HEAD_LINES
            if is_unseen and (late := find_header([(line, text)], wanted)) and late.known > 1:
                raise source.error(
                    line,
                    "a table's header came after lines that were taken for prompts. Send it "
                    "first, or name a column with the `field` option",
                )
            if text.strip():
                yield line, text.rstrip()


def _head(
    source: Source, pieces: Iterator[Piece], wanted: Sequence[str], is_named: bool
) -> list[Piece]:
    """The lines that tell the format. Whoever writes to a pipe may wait before sending more."""
    head: list[Piece] = []
    for line, text in itertools.islice(pieces, _HEAD_LINES):
        head.append((line, text))
        if source.arrived is None or line < source.arrived or not text.endswith("\n"):
            continue
        start = "".join(text for _, text in head).lstrip()
        if _JSON_START.match(start) or not start.strip("[{ \t\n"):
            # A list on the first line may be the whole file, or the turns of one record.
            if _is_json_lines(start):
                break
        elif not is_named or find_header(head, wanted):
            break
    return head


def _is_json_lines(start: str) -> bool:
    first, _, rest = start.partition("\n")
    first = first.rstrip()
    if first.startswith("["):
        return first.endswith("]") and rest.lstrip().startswith("[")
    return not (first.startswith("{") and first.endswith(("{", "[", ",")))


def _is_json(start: str, wanted: Sequence[str], is_text: bool) -> bool:
    """Under the name of a text file, only a whole record on the first line counts."""
    if not _JSON_START.match(start):
        return False
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(start)
    except (ValueError, RecursionError):
        return not is_text
    is_record = isinstance(value, dict) and {*map(plain_name, value)} & {*map(plain_name, wanted)}
    return not start[end:].partition("\n")[0].strip() and (not is_text or bool(is_record))


def _is_table(header: Header, head: Sequence[Piece], is_text: bool) -> bool:
    """Whether a header is one that nobody would write as a prompt."""
    is_first = header.line == head[0][0]
    if is_text:  # Spreadsheets save their tab-separated tables as .txt.
        return is_first and header.delimiter == "\t"
    is_terse = not any(" " in name.strip() for name in header.names)
    return (is_first and is_terse and not header.is_padded) or header.known > 1


def _unwrapped(value: Any, wanted: Sequence[str]) -> list[Any]:
    """The records inside an object such as `{"data": [...]}`, or else `value` alone."""
    if not isinstance(value, Fields):
        return [value]
    named = {plain_name(key): item for key, item in value.pairs}
    lists = [named[name] for name in _WRAPPERS if isinstance(named.get(name), list)]
    is_record = any(plain_name(name) in named for name in wanted)
    return lists[0] if len(lists) == 1 and not is_record else [value]
