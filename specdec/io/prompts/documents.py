"""Reads the documents of a corpus."""

import os
from collections.abc import Iterator
from typing import Any

from specdec.io.prompts.chats import read_messages
from specdec.io.prompts.fields import BadRecord, Fields, as_plain, checked_text, is_blank
from specdec.io.prompts.formats import JSON_SUFFIXES, TABLE_SUFFIXES, read_rows, wanted_fields
from specdec.io.prompts.source import Source

_LARGEST_TEXT = 2**30


def read_documents(
    path: str | os.PathLike[str], *, field: str | None = None, encoding: str | None = None
) -> Iterator[str]:
    """A text file whole, or `field` (by default `text`) of each record of another file."""
    source, wanted = Source(path, encoding), wanted_fields(field, ("text",))
    is_records = source.is_parquet or source.suffix in (*JSON_SUFFIXES, *TABLE_SUFFIXES)
    if not is_records and not (field and os.fspath(path) == "-"):
        yield _whole_text(source)
        return
    for line, row in read_rows(source, wanted, is_named=True):
        with source.at(line):
            document = _document(row, wanted[0])
        yield document


def _document(row: Any, field: str) -> str:
    if isinstance(row, Fields):
        row = row.get(field) if row.has(field) else row.only([field])
    if is_blank(row):
        return ""
    texts = row if isinstance(row, list) else [row]
    if isinstance(row, list) and all(isinstance(item, Fields) for item in row):
        # A role is of no use here, so a message may lack one.
        chat = [
            item if item.has("role", "from") else Fields([("role", "user"), *item.pairs])
            for item in row
        ]
        texts = [message["content"] for message in read_messages(as_plain(chat))]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord(f"{field!r} is not text. Choose another with the `field` option")
    return checked_text("\n".join(texts))


def _whole_text(source: Source) -> str:
    pieces, size = [], 0
    for _, piece in source.pieces():
        pieces.append(piece)
        if (size := size + len(piece)) > _LARGEST_TEXT:
            raise source.error(None, f"it has over {_LARGEST_TEXT:,} characters. Use a part of it")
    return "".join(pieces)
