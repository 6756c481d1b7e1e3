"""Reads prompts and their answers from a file."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

from specdec.errors import SpecdecError
from specdec.io.messages import REASONING_FIELDS, Message
from specdec.io.prompts.chats import as_chat, read_messages
from specdec.io.prompts.fields import BadRecord, Fields, as_plain, plain_name
from specdec.io.prompts.formats import read_rows
from specdec.io.prompts.layouts import LIST_FIELDS, PROMPT_FIELDS, Entry, read_entries
from specdec.io.prompts.source import Source
from specdec.training.templates import Template, missing

_PROMPT, _ANSWER = "{prompt}", "{answer}"
_ANSWER_FIELDS = ("answer", "output", "response", "completion")


@dataclasses.dataclass(frozen=True)
class Pair:
    """A prompt and its answer. Pairs of one `group` have prompts that start alike.

    The prompt is text or chat messages. The answer is text, or the assistant's whole message if
    that holds tool calls or reasoning.
    """

    prompt: str | Sequence[Message]
    answer: str | Message
    group: str = ""


def read_pairs(
    path: str | os.PathLike[str],
    *,
    prompt: str = _PROMPT,
    answer: str = _ANSWER,
    group: str = "",
    encoding: str | None = None,
) -> list[Pair]:
    """Reads JSON Lines, JSON, CSV or Parquet. Each template names a record's fields in braces.

    Left at their defaults, `prompt` and `answer` find the usual layouts by themselves, and a chat
    gives a pair for each of the assistant's turns.
    """
    asked, answered, grouped = Template(prompt), Template(answer), Template(group)
    names = [*asked.names, *answered.names, *grouped.names]
    if not names:
        raise SpecdecError(
            f"The template {prompt!r:.60} names no field. Write it like '{{prompt}}'."
        )
    chosen = (None if prompt == _PROMPT else asked, None if answer == _ANSWER else answered)
    required = [name for each in (*chosen, grouped) if each for name in each.names]
    source, pairs = Source(path, encoding), list[Pair]()
    absent: dict[str, tuple[int, BadRecord]] = {}
    present: set[str] = set()
    for line, row in read_rows(source, [*names, *PROMPT_FIELDS * (not chosen[0])], is_named=True):
        with source.at(line):
            row = Fields([("messages", row)]) if isinstance(row, list) else row
            if not isinstance(row, Fields):
                raise BadRecord(f"this is no record with the fields {', '.join(names)}. Write one")
            entry = _entry(row, *chosen)
            found = list(_exchanges(entry, row, chosen[1]))
            label = grouped.fill(row) or (f"chat {len(pairs)}" if len(found) > 1 else "")
        for note in entry.notes:
            source.warn(line, note)
        if not found:
            source.warn(line, "a chat with no answer to a user is left out, as are any others")
        pairs += [Pair(*exchange, label) for exchange in found]
        for name in required:
            if row.has(name):
                present.add(name)
            else:
                absent.setdefault(name, (line, missing(name, row)))
    # Some files leave out an empty field. One that no record has is a slip in the template.
    for name, (line, problem) in absent.items():
        if name not in present:
            raise source.error(line, str(problem))
        source.warn(line, f"{name!r} is missing, and counts as empty wherever it is")
    if not pairs:
        raise source.error(None, "it holds no examples. Add a prompt with its answer")
    return pairs


def _exchanges(entry: Entry, row: Fields, answer: Template | None) -> Iterator[tuple[Any, Any]]:
    messages = [*entry.messages, *({"role": "user", "content": text} for text in entry.turns)]
    first, is_complete = 0, bool(messages) and messages[-1]["role"] == "assistant"
    field = next((name for name in _ANSWER_FIELDS if row.get(name) is not None), None)
    if messages and (answer or (not is_complete and (field or entry.turns))):
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        # Alpaca's history is trained on, but not the earlier turns of a prompt given as a chat.
        first = 0 if entry.turns else len(messages)
        messages += _answers(row, answer or Template(f"{{{field or 'answer'}}}"))
    for index, message in enumerate(messages):
        before = messages[:index]
        is_wanted = index >= first and message["role"] == "assistant" and message.get("weight") != 0
        if is_wanted and any(each["role"] == "user" for each in before):
            is_text = not any(map(message.get, ("tool_calls", *REASONING_FIELDS)))
            is_plain = entry.turns and index == 1 and not (entry.messages or entry.tools)
            if message["content"].strip() or not is_text:
                yield (
                    entry.turns[0] if is_plain else as_chat(before, entry.tools),
                    message["content"] if is_text else message,
                )


def _entry(row: Fields, prompt: Template | None, answer: Template | None) -> Entry:
    field = prompt.only_field if prompt else None
    if prompt and not (field and (isinstance(row.get(field), list) or field in LIST_FIELDS)):
        return Entry(turns=(prompt.fill(row),))
    is_answered = answer or row.get("answer") is not None
    if not prompt and is_answered and not isinstance(row.get("prompt"), list | None):
        # These two fields settle it, whatever else could be a prompt.
        others = [(key, value) for key, value in row.pairs if plain_name(key) not in PROMPT_FIELDS]
        row = Fields([("prompt", Template(_PROMPT).fill(row)), *others])
    entry, *more = list(read_entries(row, field)) or [Entry()]
    if more or len(entry.turns) > 1:
        raise BadRecord("the record lists several prompts. Give each a record, or write a chat")
    return entry


def _answers(row: Fields, template: Template) -> list[Message]:
    value = as_plain(row.get(template.only_field)) if template.only_field else None
    items = [value] if isinstance(value, dict) and value.keys() & {"role", "from"} else value
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return read_messages(items)
    return [{"role": "assistant", "content": template.fill(row)}]
