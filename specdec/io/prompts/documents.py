"""Reads the documents of a corpus."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from specdec.io.prompts.fields import BadRecord, Fields, checked_text, is_blank, plain_name
from specdec.io.prompts.formats import JSON_SUFFIXES, TABLE_SUFFIXES, read_rows, wanted_fields
from specdec.io.prompts.source import Source, western_text

_LARGEST_TEXT = 2**30


def read_documents(path: str | os.PathLike[str], *, field: str | None = None) -> Iterator[str]:
    """A text file whole, or `field` (by default `text`) of each JSON or CSV record."""
    source, wanted = Source(path), wanted_fields(field, ("text",))
    is_records = source.suffix in (*JSON_SUFFIXES, *TABLE_SUFFIXES)
    if not is_records and not (field and os.fspath(path) == "-"):
        yield _whole_text(source)
        return
    for line, row in read_rows(source, wanted):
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
    with source.open() as (file, encoding):
        content = file.read(_LARGEST_TEXT + 1)
    if len(content) > _LARGEST_TEXT:
        raise source.error(None, f"it has over {_LARGEST_TEXT:,} bytes. Use a part of it")
    text = _decoded(content, encoding)
    if text is None or "\0" in text:
        raise source.error(None, "it is not text in a known encoding. Save it as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decoded(content: bytes, encoding: str) -> str | None:
    with contextlib.suppress(UnicodeError):
        return content.decode(encoding)
    import charset_normalizer

    # A guess is safe here, unlike in a prompt: a wrong one only costs accepted tokens.
    if text := western_text(content):
        return text
    guess = charset_normalizer.from_bytes(content).best()
    return None if guess is None else str(guess)
