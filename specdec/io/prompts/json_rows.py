"""Streams the records of JSON Lines and of JSON arrays."""

import decimal
import json
from collections.abc import Iterable, Iterator
from typing import Any

from specdec.io.prompts.fields import Fields, Number
from specdec.io.prompts.source import LONGEST_RECORD, TOO_LONG, Piece, Source

_DEEPEST = 64
_TOO_DEEP = "the JSON is nested too deeply. Flatten the record"
_DECODER = json.JSONDecoder(object_pairs_hook=Fields, parse_float=Number, strict=False)

_Event = tuple[int, int, str, Any]
"""A line, the characters read so far, and the parser's event with its value."""


def json_lines(source: Source, pieces: Iterable[Piece]) -> Iterator[tuple[int, Any]]:
    for line, text in source.lines(pieces):
        if not text.strip():
            continue
        try:
            yield line, _DECODER.decode(text.rstrip())
        except ValueError as error:
            reason = str(error).replace(": line 1", ",").split(" (char")[0]
            problem = f"invalid JSON ({reason}). Write one complete record on each line"
            raise source.error(line, problem) from error
        except RecursionError as error:
            raise source.error(line, _TOO_DEEP) from error


def json_values(source: Source, pieces: Iterable[Piece]) -> Iterator[tuple[int, Any]]:
    """The elements of outermost arrays, and any values outside them."""
    events, in_array = _events(source, pieces), False
    for line, start, kind, value in events:
        if kind == "end_array" or (kind == "start_array" and not in_array):
            in_array = not in_array
        else:
            yield line, _assemble(source, (line, start, kind, value), events, (line, start), 0)


def _assemble(
    source: Source, event: _Event, events: Iterator[_Event], start: tuple[int, int], depth: int
) -> Any:
    _, offset, kind, value = event
    if offset - start[1] > LONGEST_RECORD:
        raise source.error(start[0], TOO_LONG)
    if depth > _DEEPEST:
        raise source.error(start[0], _TOO_DEEP)
    if kind not in ("start_map", "start_array"):
        return Number.of(value) if isinstance(value, decimal.Decimal) else value
    items = []
    while (event := next(events))[2] not in ("end_map", "end_array"):
        items.append(_assemble(source, event, events, start, depth + 1))
    return items if kind == "start_array" else Fields([*zip(items[::2], items[1::2], strict=True)])


def _events(source: Source, pieces: Iterable[Piece]) -> Iterator[_Event]:
    import ijson

    found = ijson.sendable_list()
    parser = ijson.basic_parse_coro(found, multiple_values=True)
    line = offset = last_event = 0
    try:
        for line, piece in pieces:
            if piece:
                parser.send(piece.encode(errors="surrogatepass"))
            offset += len(piece)
            last_event = offset if found else last_event
            if offset - last_event > LONGEST_RECORD:
                raise source.error(line, TOO_LONG)
            yield from ((line, offset, kind, value) for kind, value in found)
            found.clear()
        parser.close()
    except (ijson.JSONError, UnicodeError, ArithmeticError) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise source.error(line, f"invalid JSON ({reason:.100}). Repair the file") from error
    yield from ((line, offset, kind, value) for kind, value in found)
