"""Renders a checkpoint's chat template, which is someone else's code, in Jinja's sandbox."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from specdec.errors import SpecdecError
from specdec.io.messages import Message, text_of, with_parsed_arguments
from specdec.text.spellings import unique_mark

_REMEDY = "Change the messages, or pass plain text with chat=False."
_END, _PART, _STRUCTURE, _TRACE = (unique_mark() for _ in range(4))
_DEVELOPER = re.compile(r"""["']developer["']""")


def render_chat(
    template: str,
    messages: list[Message],
    variables: Mapping[str, Any],
    escape: Callable[[Message], Message],
) -> str:
    """The text of a checked conversation, ending where the model is to go on.

    That is inside the last message if it is the assistant's, and else at the start of a new turn.
    The variables `continue_final_message` and `add_generation_prompt` overrule this.
    """
    last, opened = messages[-1], variables.get("add_generation_prompt")
    continued = variables.get("continue_final_message")
    if continued is None:
        continued = opened is None and last["role"] == "assistant" and not last.get("tool_calls")
    if continued and opened:
        raise SpecdecError("Set only one of continue_final_message and add_generation_prompt.")

    if not _DEVELOPER.search(template):  # OpenAI's newer name for the system's role.
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]

    def rendered(messages: list[Message]) -> str:
        messages = [escape(message) for message in messages]
        if continued:
            # The space shows whether the template trims the message.
            messages[-1] = _extended(messages[-1], f"{_END} ")
        return _render_adapted(template, messages, variables, not continued and opened is not False)

    messages = _with_fitting_arguments(messages, rendered)
    text = rendered(messages)
    _check_none_vanishes(messages, rendered)
    if not continued:
        return text
    text, found, after = text.rpartition(_END)
    if not found:
        raise SpecdecError(
            f"The model's chat template drops the last message, so the {last['role']}'s words "
            f"cannot be continued. {_REMEDY}"
        )
    return text if after.startswith(" ") or not text_of(last).strip() else text.rstrip()


def render(
    template: str, messages: list[Message], variables: Mapping[str, Any], opened: bool
) -> str:
    """Runs the template as it is. If `opened`, it ends by opening the assistant's turn."""
    fixed = {"messages": messages, "add_generation_prompt": opened}
    try:
        return _compile(template).render({"tools": None, "documents": None, **variables, **fixed})
    except SpecdecError:
        raise
    except Exception as error:  # A template can fail in any way that Python can.
        raise _failed(error) from error


@functools.lru_cache(maxsize=16)
def variables_of(template: str) -> frozenset[str]:
    """The names that a template reads from its caller."""
    try:
        return frozenset(jinja2.meta.find_undeclared_variables(_environment().parse(template)))
    except (jinja2.TemplateError, RecursionError) as error:
        raise _failed(error) from error


def _failed(error: Exception) -> SpecdecError:
    cause = f"{type(error).__name__}: {error!s:.300}"
    return SpecdecError(f"The model's chat template failed ({cause}). {_REMEDY}")


def _with_fitting_arguments(
    messages: list[Message], rendered: Callable[[list[Message]], str]
) -> list[Message]:
    """Tool calls get their arguments as objects, unless the template can only print strings."""
    if (parsed := list(map(with_parsed_arguments, messages))) == messages:
        return messages
    probe = [_with_calls(message, lambda _: {"arguments": {_PART: ""}}) for message in parsed]
    with contextlib.suppress(SpecdecError):
        if str({_PART: ""}) not in rendered(probe):
            return parsed
    return messages


def _with_calls(message: Message, change: Callable[[int], dict[str, Any]]) -> Message:
    """`message`, with some fields of each tool call's function replaced."""
    calls = [
        {**call, "function": {**call["function"], **change(i)}}
        if isinstance(call.get("function"), Mapping)
        else {**call, **change(i)}
        for i, call in enumerate(message.get("tool_calls", ()))
    ]
    return message | {"tool_calls": calls} if calls else message


def _check_none_vanishes(messages: list[Message], rendered: Callable[[list[Message]], str]) -> None:
    """Renders the chat with a number in each message or tool call, and looks for those."""
    wanted: list[str] = []

    def mark(what: str) -> str:
        wanted.append(what)
        return f"{_TRACE}{len(wanted) - 1:09}"

    def marked(number: int, message: Message) -> Message:
        what = f"message {number}, whose role is {message['role']!r:.40}"
        if message.get("tool_calls"):  # Words beside a call count as reasoning, which may go.
            return _with_calls(message, lambda i: {"name": mark(f"tool call {i + 1} of {what}")})
        return _extended(message, mark(what)) if text_of(message).strip() else message

    try:
        text = rendered([marked(number, message) for number, message in enumerate(messages, 1)])
    except SpecdecError:  # It looks into the texts, or knows its tools by name.
        return
    found = set(map(int, re.findall(rf"{_TRACE}(\d{{9}})", text)))
    if lost := next((what for i, what in enumerate(wanted) if i not in found), None):
        raise SpecdecError(
            f"The model's chat template leaves out {lost}. Give it another role, or join it to a "
            "message that the template keeps."
        )


def _render_adapted(
    template: str, messages: list[Message], variables: Mapping[str, Any], opened: bool
) -> str:
    """A template gets parts and null content if it understands them, and strings otherwise."""

    def attempt(messages: list[Message]) -> str:
        with contextlib.suppress(SpecdecError):
            return render(template, messages, variables, opened)
        return ""

    def has_parts(message: Message) -> bool:
        return isinstance(message.get("content"), list)

    def filled(messages: list[Message]) -> list[Message]:
        return [m | {"content": m.get("content") or ""} for m in messages]

    if count := sum(map(has_parts, messages)):
        # Other templates fail on a list, drop it, or print it with all its keys.
        probe = [{"type": "text", "text": _PART, _STRUCTURE: ""}]
        text = attempt([m | {"content": probe} if has_parts(m) else m for m in filled(messages)])
        if _STRUCTURE in text or text.count(_PART) < count:
            messages = [m | {"content": text_of(m)} if has_parts(m) else m for m in messages]
    if any(message.get("content") is None for message in messages):
        text, plain = attempt(messages), attempt(filled(messages))
        if text and (not plain or text.count("None") <= plain.count("None")):
            return text
    return render(template, filled(messages), variables, opened)


def _extended(message: Message, text: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, str):
        return message | {"content": content + text}
    last = content[-1] | {"text": content[-1]["text"] + text}
    return message | {"content": [*content[:-1], last]}


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: object) -> NoReturn:
    raise SpecdecError(
        f"The model's chat template refused: {str(reason).rstrip('.'):.300}. {_REMEDY}"
    )


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML and sort keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    return _environment().from_string(template)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment
