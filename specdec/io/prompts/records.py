"""Turns the records of a file into prompts."""

import ast
import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from specdec.io.prompts.fields import (
    CATEGORY_FIELD,
    ID_FIELDS,
    BadRecord,
    Fields,
    as_plain,
    checked_text,
    is_blank,
    plain_name,
)
from specdec.io.prompts.formats import read_rows, wanted_fields
from specdec.io.prompts.source import Source

_LIST_FIELDS = ("turns", "messages")
_PROMPT_FIELDS = ("prompt", "question", *_LIST_FIELDS)

Message = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class PromptRecord:
    """One entry of a prompt file.

    Attributes:
        turns: What the user says, one string for each answer to generate.
        messages: A conversation, if the file gave one, without any answer at its end. `turns` is
            then its last user message.
        id: From `question_id`, `task_id` or `id`, or else the record's number, from 1.
        category: From `category`.
        line: Where the record starts in the file, from 1.
    """

    turns: tuple[str, ...]
    messages: tuple[Message, ...] | None
    id: str
    category: str | None
    line: int

    def first_prompt(self) -> str | list[Message]:
        """What to pass to `specdec.generate` for the first answer."""
        return self.turns[0] if self.messages is None else [dict(m) for m in self.messages]


def read_prompts(
    path: str | os.PathLike[str], *, field: str | None = None
) -> Iterator[PromptRecord]:
    """Streams the prompts of a text, JSON Lines, JSON or CSV file, or of standard input (`-`).

    Args:
        path: The file, which may be gzipped.
        field: The key or column with the prompt. By default, whichever of `prompt`, `question`,
            `turns` and `messages` a record has.

    Raises:
        SpecdecError: On reaching a broken or ambiguous record, or the end of a file with none.
    """
    source, wanted, ordinal = Source(path), wanted_fields(field, _PROMPT_FIELDS), 0
    for ordinal, (line, row) in enumerate(read_rows(source, wanted, is_named=field is not None), 1):
        try:
            if field is not None and not isinstance(row, Fields):
                raise BadRecord(f"found no field {field!r}. Check the name, or leave it out")
            record = _record(row, wanted, ordinal, line)
        except BadRecord as problem:
            raise source.error(line, str(problem)) from None
        except RecursionError:
            raise source.error(line, "the record is nested too deeply. Flatten it") from None
        yield record
    if not ordinal:
        raise source.error(None, "it holds no prompts. Write one on each line")


def _record(row: Any, wanted: Sequence[str], ordinal: int, line: int) -> PromptRecord:
    prompt, name, category = row, None, None
    if isinstance(row, Fields):
        field, prompt = row.only(wanted)
        if row.from_table and plain_name(field) in _LIST_FIELDS:
            prompt = _list_in_cell(prompt)
        name = next(filter(None, (_label(row, key) for key in ID_FIELDS)), None)
        category = _label(row, CATEGORY_FIELD)
    prompt, messages = as_plain(prompt), None
    if isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt):
        messages = _conversation(prompt)
        prompt = [m["content"] for m in messages if m["role"] == "user"][-1]
    turns = tuple(map(_turn, prompt if isinstance(prompt, list) and prompt else [prompt]))
    return PromptRecord(turns, messages, name or str(ordinal), category, line)


def _label(row: Fields, name: str) -> str | None:
    value = as_plain(row.get(name))
    return None if value is None else checked_text(str(value).strip())


def _list_in_cell(cell: str) -> Any:
    """A list as JSON, or as pandas writes it."""
    if not cell.lstrip().startswith("["):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return parse(cell.strip())
    raise BadRecord(f"{cell!r:.60} is not a valid list. Write it as JSON")


def _turn(text: Any) -> str:
    if is_blank(text):
        raise BadRecord("a prompt is empty. Fill it in, or remove it")
    if not isinstance(text, str):
        raise BadRecord(f"a prompt is {text!s:.60}. Give text, a list of texts or chat messages")
    return checked_text(text)


def _conversation(items: list[Any]) -> tuple[Message, ...]:
    messages = [_message(item, number) for number, item in enumerate(items, 1)]
    if not any(message["role"] == "user" for message in messages):
        raise BadRecord("no message has the role 'user'. Add one")
    while messages[-1]["role"] == "assistant":
        messages.pop()
    return tuple(messages)


def _message(item: Any, number: int) -> Message:
    pairs = [(str(key), value) for key, value in item.items()] if isinstance(item, dict) else []
    fields = Fields(pairs)
    role, content = fields.get("role"), fields.get("content")
    if not isinstance(role, str) or "content" not in (plain_name(key) for key, _ in pairs):
        raise BadRecord(f"message {number} is malformed. Give it a 'role' and a 'content'")
    parts = content if isinstance(content, list) else [content or ""]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord(f"message {number} holds something other than text. Remove that part")
    others = {key: value for key, value in pairs if plain_name(key) not in ("role", "content")}
    return {"role": plain_name(role), "content": checked_text("".join(map(str, texts))), **others}
