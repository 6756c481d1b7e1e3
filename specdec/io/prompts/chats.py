"""Rewrites messages and tools, as data sets and APIs spell them, in the form of chat templates."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from specdec.io.messages import Chat, Message
from specdec.io.prompts.fields import BadRecord, Fields, as_plain, checked_text, plain_name

_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts")
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation"), "tool"),
}
_SCHEMA_KEYS = ("parameters", "input_schema", "parametersJsonSchema")


def as_chat(messages: Iterable[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    """Copies of the messages, which take any tools along to the chat template."""
    copies = [dict(message) for message in messages]
    return Chat(copies, {"tools": list(tools)}) if tools else copies


def read_messages(items: Iterable[Any]) -> list[Message]:
    """Reads the messages of transformers, ShareGPT, OpenAI, Anthropic and Gemini."""
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        try:
            for message in _messages(item):
                # The Responses API lists each call of one turn as an item of its own.
                is_call = item.get("type") == "function_call"
                if is_call and messages and messages[-1]["role"] == "assistant":
                    messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
                else:
                    messages.append(message)
        except BadRecord as problem:
            raise BadRecord(f"message {number} {problem}") from None
    return messages


def read_text(content: Any) -> str:
    """Text, or the text of its parts."""
    if isinstance(content, dict):
        content = content.get("parts", [content])
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord("holds something other than text. Remove that part")
    return checked_text("".join(map(str, texts)))


def read_tools(value: Any) -> Iterator[dict[str, Any] | None]:
    """Each function as `{"type": "function", "function": {"name": ...}}`, and None for the rest."""
    for tool in map(_parsed, _listed(as_plain(value))):
        tool = tool if isinstance(tool, dict) else {}
        if declared := _first(tool, "functionDeclarations", "function_declarations"):
            yield from read_tools(declared)
        elif isinstance(tool.get("function"), dict):
            yield tool
        elif "name" in tool:
            own = {"parameters" if k in _SCHEMA_KEYS else k: v for k, v in tool.items()}
            own.pop("type", None)
            yield {"type": "function", "function": own}
        else:
            yield None


def _messages(item: Any) -> Iterator[Message]:
    item = item if isinstance(item, dict) else {}
    if item.get("type") == "function_call":
        yield {"role": "assistant", "content": "", "tool_calls": [_call(item)]}
    elif item.get("type") == "function_call_output":
        yield _result(item.get("output"), tool_call_id=item.get("call_id"))
    elif item.get("type") != "reasoning":  # That API's reasoning is encrypted.
        yield from _spoken([(str(key), value) for key, value in item.items()])


def _spoken(pairs: list[tuple[str, Any]]) -> Iterator[Message]:
    fields, keys = Fields(pairs), {plain_name(key) for key, _ in pairs}
    role = next(filter(None, map(fields.get, _ROLE_KEYS)), "user" if "parts" in keys else None)
    contents = (value for key, value in pairs if plain_name(key) in _CONTENT_KEYS)
    content = next((value for value in contents if value is not None), "")
    if not isinstance(role, str) or keys.isdisjoint(
        (*_CONTENT_KEYS, "tool_calls", "function_call")
    ):
        raise BadRecord("is malformed. Give it a 'role' and a 'content'")
    role = _ROLES.get(plain_name(role), plain_name(role))
    # Templates test whether a key is there, so one that is null must go.
    others = {
        key: value
        for key, value in pairs
        if plain_name(key) not in (*_ROLE_KEYS, *_CONTENT_KEYS) and value not in (None, [])
    }
    calls = [*_listed(others.pop("tool_calls", [])), *_listed(others.pop("function_call", []))]
    if role == "function_call":
        role, content, calls = "assistant", "", _listed(content)
    texts, has_results = [], False
    for part in content if isinstance(content, list) else [content]:
        block = part if isinstance(part, dict) else {}
        if block.get("type") == "tool_use":
            calls.append(block)
        elif call := _first(block, "functionCall", "function_call"):
            calls.append(call)
        elif block.get("type") == "tool_result":
            has_results = True
            yield _result(block.get("content"), tool_call_id=block.get("tool_use_id"))
        elif isinstance(result := _first(block, "functionResponse", "function_response"), dict):
            has_results = True
            yield _result(result.get("response"), name=result.get("name"))
        elif block.get("type") == "thinking" or block.get("thought"):
            others["reasoning_content"] = read_text(_first(block, "thinking", "text") or "")
        else:
            texts.append(part)
    if calls:
        others["tool_calls"] = [_call(call) for call in calls]
    if texts or not has_results:
        yield {"role": role, "content": read_text(texts), **others}


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord(f"has a tool call with no name, {call!r:.60}. Give it one")
    # APIs send the arguments as a string of JSON, and templates expect the object.
    arguments = _parsed(_first(function, "arguments", "input", "args") or {})
    label = {"id": name} if (name := _first(call, "call_id", "id")) else {}
    named = {"name": function["name"], "arguments": arguments}
    return {**label, "type": "function", "function": named}


def _result(content: Any, **labels: Any) -> Message:
    text = json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else content or ""
    return {"role": "tool", "content": read_text(text), **{k: v for k, v in labels.items() if v}}


def _first(entries: dict[str, Any], *keys: str) -> Any:
    return next(filter(None, map(entries.get, keys)), None)


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value := _parsed(value), list) else [value]
