"""Reads the documents of a corpus."""

import os
from collections.abc import Iterator
from typing import Any

from specdec.io.prompts.fields import BadRecord, Fields, checked_text, is_blank, plain_name
from specdec.io.prompts.formats import JSON_SUFFIXES, TABLE_SUFFIXES, read_rows, wanted_fields
from specdec.io.prompts.source import Source

_LARGEST_TEXT = 2**30


def read_documents(path: str | os.PathLike[str], *, field: str | None = None) -> Iterator[str]:
    """A text file whole, or `field` (by default `text`) of each JSON or CSV record."""
    source, wanted = Source(path), wanted_fields(field, ("text",))
    is_records = source.suffix in (*JSON_SUFFIXES, *TABLE_SUFFIXES)
    if not is_records and not (field and os.fspath(path) == "-"):
        yield _whole_text(source)
        return
    for line, row in read_rows(source, wanted, is_named=True):
        try:
            yield _document(row, wanted[0])
        except BadRecord as problem:
            raise source.error(line, str(problem)) from None


def _document(row: Any, field: str) -> str:
    if isinstance(row, Fields):
        is_present = any(plain_name(key) == plain_name(field) for key, _ in row.pairs)
        row = row.get(field) if is_present else row.only([field])
    if is_blank(row):
        return ""
    parts = row if isinstance(row, list) else [row]
    texts = [part.get("content") or "" if isinstance(part, Fields) else part for part in parts]
    if isinstance(row, Fields) or not all(isinstance(text, str) for text in texts):
        raise BadRecord(f"{field!r} is not text. Choose another with the `field` option")
    return checked_text("\n".join(texts))


def _whole_text(source: Source) -> str:
    pieces, size = [], 0
    for _, piece in source.pieces():
        pieces.append(piece)
        if (size := size + len(piece)) > _LARGEST_TEXT:
            raise source.error(None, f"it has over {_LARGEST_TEXT:,} characters. Use a part of it")
    return "".join(pieces)
