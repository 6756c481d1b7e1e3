"""Turns the records of a file into prompts."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from specdec.io.messages import Message
from specdec.io.prompts.chats import as_chat
from specdec.io.prompts.fields import BadRecord, Fields
from specdec.io.prompts.formats import read_rows, wanted_fields
from specdec.io.prompts.layouts import PROMPT_FIELDS, Entry, read_entries
from specdec.io.prompts.source import Source

_PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"


@dataclasses.dataclass(frozen=True)
class PromptRecord:
    """One entry of a prompt file.

    Attributes:
        turns: What the user says, one string for each answer to generate.
        messages: A conversation, if the file gave one, without any answer at its end. `turns`
            then starts with its last user message.
        id: From `question_id`, `task_id` or `id`, or else the record's number, from 1.
        category: From `category`.
        line: Where the record starts in the file, from 1.
        tools: The functions that the model may call. `first_prompt` carries them.
        answers: The right answers, from `answer`, by which a benchmark judges accuracy.
    """

    turns: tuple[str, ...]
    messages: tuple[Message, ...] | None
    id: str
    category: str | None
    line: int
    tools: tuple[dict[str, Any], ...] = ()
    answers: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def first_prompt(self) -> str | list[Message]:
        """What to pass to `specdec.generate` for the first answer."""
        return self.turns[0] if self.messages is None else as_chat(self.messages, self.tools)


def read_prompts(
    path: str | os.PathLike[str], *, field: str | None = None, encoding: str | None = None
) -> Iterator[PromptRecord]:
    """Streams the prompts of a text, JSON, CSV or Parquet file, or of standard input (`-`).

    Args:
        path: The file, which may be gzipped.
        field: The key or column with the prompt. By default, the usual layouts are recognised.
        encoding: Such as "cp1251". By default it is detected, and doubt is an error.

    Raises:
        SpecdecError: On reaching a broken or ambiguous record, or the end of a file with none.
    """
    source, wanted, ordinal = Source(path, encoding), wanted_fields(field, PROMPT_FIELDS), 0
    for line, row in read_rows(source, wanted, is_named=field is not None):
        with source.at(line):
            if field is not None and not isinstance(row, Fields):
                raise BadRecord(f"found no field {field!r}. Check the name, or leave it out")
            entries = list(read_entries(row, field))
            records = [_record(each, n, line) for n, each in enumerate(entries, ordinal + 1)]
        for note in entries[0].notes if entries else ["chats with no user are left out"]:
            source.warn(line, note)
        ordinal += len(records)
        yield from records
    if not ordinal:
        raise source.error(None, "it holds no prompts. Write one on each line")


def _record(entry: Entry, ordinal: int, line: int) -> PromptRecord:
    turns, messages = entry.turns, list(entry.messages)
    if not turns:
        asked = [message["content"] for message in messages if message["role"] == "user"]
        if not asked:
            roles = [message["role"] for message in messages]
            raise BadRecord(f"no message has the role 'user', only {roles!r:.100}. Add one")
        if not asked[-1].strip():
            raise BadRecord("a prompt is empty. Fill it in, or remove it")
        while messages[-1]["role"] == "assistant" and not entry.continues:
            messages.pop()
        turns = (asked[-1],)
    elif messages or entry.tools:
        messages.append({"role": "user", "content": turns[0]})
    if any(
        x.lstrip().startswith(_PLACEHOLDER) for x in (*turns, *(m["content"] for m in messages))
    ):
        raise BadRecord(
            "this is SPEED-Bench's placeholder for a prompt that it may not distribute. Fill such "
            "rows in with NVIDIA's script for preparing the data set, or remove them"
        )
    name = entry.id or str(ordinal)
    return PromptRecord(
        turns, tuple(messages) or None, name, entry.category, line, entry.tools, entry.answers
    )
