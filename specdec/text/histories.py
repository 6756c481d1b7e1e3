"""Brings earlier tool calls, as clients send them, into the form that a template can show.

If the template prints only content, the calls go there. Llama 3 and gpt-oss get a turn for each
call, and Mistral gets ids of nine characters. Arguments in a JSON string are parsed, unless the
template can only print a string.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from specdec.io.messages import Message, function_of, text_of
from specdec.text.spellings import unique_mark

_NO_REASONING, _BEFORE_CALLS = "<think>\n\n</think>\n", unique_mark()


def one_call_each(chat: list[Message]) -> list[Message]:
    """Parallel calls become a turn each, followed by its result."""
    done: list[Message] = []
    waiting = chat[::-1]
    while waiting:
        message = waiting.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            done.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        places = {str(call.get("id")): i for i, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), 0))
        for i, call in enumerate(calls):
            turn = {"role": message["role"], "content": ""} if i else message
            done += [turn | {"tool_calls": [call]}, *results[i : i + 1]]
        done += results[len(calls) :]
    return done


def for_harmony(chat: list[Message]) -> list[Message]:
    """Its template takes words beside a call for reasoning, and refuses to have both."""

    def merged(message: Message) -> Message:
        if not (message.get("tool_calls") and message.get("thinking") and text_of(message)):
            return message
        return message | {"thinking": f"{message['thinking']}\n\n{text_of(message)}", "content": ""}

    return one_call_each(list(map(merged, chat)))


def for_mistral(chat: list[Message]) -> list[Message]:
    """Its templates want ids of nine characters, and print a function's keys as they come."""

    def short(given: Any) -> str:
        is_fit = isinstance(given, str) and len(given) == 9 and given.isalnum()
        return given if is_fit else hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    def fitted(message: Message) -> Message:
        if "tool_call_id" in message:
            return message | {"tool_call_id": short(message["tool_call_id"])}
        calls = [
            {**call, "id": short(call.get("id")), "function": _name_first(call)}
            for call in message.get("tool_calls", ())
        ]
        return message | {"tool_calls": calls} if calls else message

    return list(map(fitted, chat))


def with_calls_in_content(message: Message) -> Message:
    """For a template that asks for `<tool_call>` but prints only content, as SmolLM3's does."""
    calls = [
        f"<tool_call>\n{json.dumps(_name_first(call), ensure_ascii=False)}\n</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    content = "\n".join(filter(None, [text_of(message), *calls]))
    mark = _BEFORE_CALLS * ("</think>" not in text_of(message))
    return message | {"content": mark + content} if calls else message


def with_reasoning_before_calls(text: str, reasons: bool) -> str:
    """Finishes such a chat. After calls without a `<think>`, SmolLM3 speaks as the user."""
    text = text.replace(_NO_REASONING + _BEFORE_CALLS, _NO_REASONING)
    return text.replace(_BEFORE_CALLS, _NO_REASONING * reasons)


def _name_first(call: Mapping[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    return {"name": function.get("name"), "arguments": function.get("arguments", {})}
