"""Chat messages as people write them: checked, and brought into the forms that templates read."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from specdec.errors import SpecdecError

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


class Chat(list[Message]):
    """Messages that bring chat options of their own, such as the `tools` of a record in a file."""

    def __init__(self, messages: Iterable[Message], options: Mapping[str, Any]) -> None:
        super().__init__(messages)
        self.options = dict(options)


class EncodedChat(list[int]):
    """The ids of a chat, with the options under which its answer is to be read."""

    def __init__(self, tokens: Iterable[int], options: Mapping[str, Any]) -> None:
        super().__init__(tokens)
        self.options = dict(options)


def checked_messages(messages: Any) -> list[Message]:
    """Copies of the messages. Their content is a string, a list of text parts, None or absent."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise SpecdecError("A chat must be a list with at least one message.")
    return [_checked(message) for message in messages]


def checked_options(options: Any) -> dict[str, Any]:
    """The variables for a chat template, as a dict."""
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise SpecdecError(
            "chat_options must map the template's variables to values, as in "
            f"{{'enable_thinking': False}}, not {options!r:.60}."
        )
    if "messages" in options:
        raise SpecdecError("chat_options cannot set messages. Pass them as the prompt.")
    for name in ("tools", "documents"):
        if options.get(name) is not None and not _is_list_of_mappings(options[name]):
            raise SpecdecError(
                f"{name} in chat_options must be a list of JSON objects, not {options[name]!r:.60}."
            )
    for name in ("add_generation_prompt", "continue_final_message", "enable_thinking"):
        if not isinstance(options.get(name), bool | None):
            raise SpecdecError(
                f"{name} in chat_options must be True or False, not {options[name]!r:.60}."
            )
    return dict(options)


def text_of(message: Mapping[str, Any]) -> str:
    """The content of a checked message, as one string."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def function_of(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a tool or a call that has its name. OpenAI's layout wraps it."""
    return entry["function"] if isinstance(entry.get("function"), Mapping) else entry


def with_parsed_arguments(message: Message) -> Message:
    """APIs give a tool call's arguments as a JSON string, where most templates need the object."""

    def parsed(call: Mapping[str, Any]) -> Mapping[str, Any]:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            arguments = json.loads(call["function"]["arguments"] or "{}")
            return {**call, "function": {**call["function"], "arguments": arguments}}
        return call

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(parsed, calls))} if calls else message


def _checked(message: Any) -> Message:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise _malformed(message)
    message, content = dict(message), message.get("content")
    if isinstance(images := message.get("images"), list | tuple) and images:  # Ollama's layout.
        raise SpecdecError("A message has 'images', and specdec reads only text. Remove them.")
    if message.get("tool_calls") in (None, [], ()):
        message.pop("tool_calls", None)  # Clients write these, and templates test for the key.
    elif not _is_list_of_mappings(message["tool_calls"]):
        raise SpecdecError(
            f"A message's tool_calls must be a list of objects, not {message['tool_calls']!r:.80}."
        )
    if isinstance(content, list | tuple):
        message["content"] = [_text_part(part) for part in content] or ""
    elif content is None:
        # Templates print a missing field as nothing, so a misspelt key would lose the text.
        if message["role"] == "user" or not ("content" in message or message.get("tool_calls")):
            raise _malformed(message)
    elif not isinstance(content, str):
        raise _malformed(message)
    # Templates differ in the name under which they read the reasoning.
    for name in REASONING_FIELDS:
        if message.get(name) is not None:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


def _text_part(part: Any) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type", next(iter(part), "text")) if isinstance(part, Mapping) else "text"
    if kind not in _TEXT_PARTS:
        raise SpecdecError(
            f"A message has a part of type {kind!r:.40}, and specdec reads only text. "
            "Remove that part."
        )
    if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
        raise SpecdecError(
            f"A part of a message must be like {{'type': 'text', 'text': 'Hi'}}, not {part!r:.80}."
        )
    return {"type": "text", "text": part["text"]}


def _is_list_of_mappings(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def _malformed(message: Any) -> SpecdecError:
    return SpecdecError(
        f"A message must look like {{'role': 'user', 'content': 'text'}}, not {message!r:.100}."
    )
