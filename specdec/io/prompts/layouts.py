"""Finds the prompt in a record, as data sets and the request files of APIs lay it out."""

import ast
import contextlib
import dataclasses
import json
import numbers
from collections.abc import Iterator
from typing import Any

from specdec.io.messages import Message
from specdec.io.prompts.chats import read_messages, read_text, read_tools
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

_USUAL_FIELDS = ("prompt", "question", "turns", "messages")
_CHAT_FIELDS = ("conversations", "conversation", "contents")
PROMPT_FIELDS = (*_USUAL_FIELDS, *_CHAT_FIELDS, "instruction")
LIST_FIELDS = ("turns", "messages", "conversations", "conversation")

_ROLES = {"system", "user", "assistant", "tool", "ipython"}
_SYSTEM_FIELDS = ("system", "system_prompt", "system_instruction", "systeminstruction")
_TOOL_FIELDS = ("tools", "functions")
# Around a request of OpenAI, Anthropic, Gemini and Bedrock.
_ENVELOPES = ("body", "params", "request", "modelinput")
_REQUEST_IDS = ("custom_id", "key", "recordid")
_SETTINGS = {
    *("temperature", "top_p", "top_k", "stop", "stop_sequences", "logit_bias"),
    *("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens"),
    *("response_format", "tool_choice", "generation_config", "generationconfig"),
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A record's prompt, with any answers that its chat holds.

    Attributes:
        turns: What the user says, if the record gives it as text.
        messages: The chat. With `turns`, what comes before them, such as a system prompt.
        continues: Whether a last message of the assistant is the start of the answer.
        notes: What the user should be told about how the record was read.
        answers: The references in its field `answer`.
    """

    turns: tuple[str, ...] = ()
    messages: tuple[Message, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    id: str | None = None
    category: str | None = None
    continues: bool = False
    notes: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()


def read_entries(row: Any, field: str | None = None) -> Iterator[Entry]:
    """Usually one entry. A completions request may list several, and ShareGPT has empty chats."""
    if not isinstance(row, Fields):
        yield _entry(as_plain(row))
        return
    if _is_empty_chat(row, field):
        return
    body = _body(row, field)
    is_request = body is not row or row.get("model") is not None
    name, value = body.only([field]) if field else _prompt(body, is_request)
    name, value = plain_name(name), as_plain(value)
    if body.from_table and name in LIST_FIELDS and isinstance(value, str):
        value = _list_in_cell(value)
    if row.has("multiturn") and _is_chat(value):
        # SPEED-Bench's prepared files give the turns as messages, with no answers between them.
        messages = read_messages(value)
        if all(message["role"] == "user" for message in messages):
            name, value = "turns", [message["content"] for message in messages]
    if name == "contents" and not isinstance(value, str):
        parts = value if isinstance(value, list) else [value]
        is_chat = any(isinstance(part, dict) and part.keys() & {"role", "parts"} for part in parts)
        value = parts if is_chat else [{"parts": parts}]

    ids = (*_REQUEST_IDS, *ID_FIELDS) if body is not row else (*ID_FIELDS, "custom_id")
    label = next(filter(None, (_label(row, key) for key in ids)), None)
    notes = list(_unused(row, body, name))
    values = [value]
    if name in ("prompt", "question") and _is_texts(value) and len(value) > 1:
        if is_request:
            values = value
        else:
            notes.append(
                f"the list in {name!r} is read as the turns of one conversation. Call it 'turns' "
                "if it is one, or else give each prompt a record of its own"
            )
    for number, each in enumerate(values, 1):
        entry = _entry(each)
        # A field that the user names is the whole prompt, unless it holds a chat.
        if field is None or entry.messages:
            entry = _with_context(entry, body)
        yield dataclasses.replace(
            entry,
            id=f"{label}/{number}" if label and len(values) > 1 else label,
            category=_label(row, CATEGORY_FIELD),
            continues=body is row.get("params"),
            notes=(*notes, *entry.notes, *_unknown_roles(entry)),
            answers=_answers(row) if len(values) == 1 and name != "answer" else (),
        )


def _answers(row: Fields) -> tuple[str, ...]:
    """A text, a number or a list of them. Anything else is no reason to refuse the prompt."""
    given = (value for key, value in row.pairs if plain_name(key) == "answer")
    listed = (each for value in given for each in (value if isinstance(value, list) else [value]))
    return tuple(str(x) for x in listed if isinstance(x, str | numbers.Number) and not is_blank(x))


def _list_in_cell(cell: str) -> Any:
    """A list as JSON, or as pandas writes it."""
    if not cell.lstrip().startswith("["):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return parse(cell.strip())
    raise BadRecord(f"{cell!r:.60} is not a valid list. Write it as JSON")


def _is_empty_chat(row: Fields, field: str | None) -> bool:
    """ShareGPT was cut into pieces by length, and in some of them the user says nothing."""
    if (
        not row.has("conversations")
        or row.has(*_USUAL_FIELDS)
        or field not in (None, "conversations")
    ):
        return False
    chat = as_plain(row.get("conversations")) or []
    if not _is_chat(chat):
        return not chat
    return all(message["role"] in ("assistant", "system") for message in read_messages(chat))


def _body(row: Fields, field: str | None) -> Fields:
    """The request inside a line of a batch file, or else the record itself."""
    if row.has(*([field] if field else _USUAL_FIELDS)):
        return row
    return next((body for name in _ENVELOPES if isinstance(body := row.get(name), Fields)), row)


def _prompt(body: Fields, is_request: bool) -> tuple[str, Any]:
    # Many chat data sets repeat one of the user's messages as `prompt`.
    chat, text = as_plain(body.get("messages")), body.get("prompt")
    if isinstance(text, str) and _is_chat(chat):
        contents = (message["content"].strip() for message in read_messages(chat))
        if text.strip() in contents:
            return "messages", chat
    for names in (_USUAL_FIELDS, _CHAT_FIELDS, ("input",) * is_request):
        if any(body.get(name) is not None for name in names):
            return body.only(names)
    if body.get("instruction") is None:
        return body.only(PROMPT_FIELDS)
    parts = (body.get(name) for name in ("instruction", "input", "context"))
    return "instruction", "\n".join(_turn(as_text(part)) for part in parts if part is not None)


def as_text(value: Any) -> Any:
    """A number as the file wrote it. Anything else stays as it is."""
    return value if isinstance(value, bool | list | Fields | bytes) else str(value)


def _entry(value: Any) -> Entry:
    if _is_chat(value):
        return Entry(messages=tuple(read_messages(value)))
    return Entry(turns=tuple(map(_turn, value if isinstance(value, list) and value else [value])))


def _with_context(entry: Entry, body: Fields) -> Entry:
    """Adds the system prompt, Alpaca's earlier exchanges, and the tools."""
    before: list[Message] = []
    for name in (*_SYSTEM_FIELDS, *["instructions"] * body.has("input")):
        if (value := as_plain(body.get(name))) is not None:
            try:
                system = {"role": "system", "content": read_text(value)}
            except BadRecord as problem:
                raise BadRecord(f"{name!r} {problem}") from None
            before += [system] * (system not in (*before, *entry.messages[:1]))
    if body.has("instruction") and isinstance(history := body.get("history"), list):
        for exchange in history:
            if not _is_texts(exchange) or len(exchange) != 2:
                raise BadRecord("'history' must list pairs of a prompt and its answer. Mend it")
            roles = zip(("user", "assistant"), exchange, strict=True)
            before += [{"role": role, "content": checked_text(text)} for role, text in roles]
    given = (value for name in _TOOL_FIELDS if (value := body.get(name)) is not None)
    tools = [tool for value in given for tool in read_tools(value)]
    return dataclasses.replace(
        entry,
        messages=(*before, *entry.messages),
        tools=tuple(filter(None, tools)),
        notes=("a tool that is not a JSON function with a name is left out",) * (None in tools),
    )


def _unused(row: Fields, body: Fields, prompt_field: str) -> Iterator[str]:
    used = {prompt_field, "instructions", *_SYSTEM_FIELDS, *_TOOL_FIELDS}
    keys = {key for key, value in body.pairs if not is_blank(value) and plain_name(key) not in used}
    # In a data set, most other fields only describe the record.
    named = _SETTINGS | {"n", "seed"} if row.has("model") else _SETTINGS
    if unused := sorted(key for key in keys if body is not row or plain_name(key) in named):
        yield f"the request's {', '.join(unused):.300} will not be used. Give settings as options"
    if body is not row and prompt_field == "prompt":
        yield "a completions request expects no chat template. Pass --nochat, or chat=False"


def _unknown_roles(entry: Entry) -> Iterator[str]:
    for role in sorted({message["role"] for message in entry.messages} - _ROLES):
        yield f"chat templates may drop messages with the role {role!r:.40}. Check its spelling"


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _label(row: Fields, name: str) -> str | None:
    value = row.get(name)
    if value is None:
        return None
    return checked_text(str(as_plain(value) if isinstance(value, list | Fields) else value).strip())


def _turn(text: Any) -> str:
    if is_blank(text):
        raise BadRecord("a prompt is empty. Fill it in, or remove it")
    if not isinstance(text, str):
        raise BadRecord(f"a prompt is {text!s:.60}. Give text, a list of texts or chat messages")
    return checked_text(text)
