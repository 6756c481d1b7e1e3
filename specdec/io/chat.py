"""Renders a checkpoint's chat template, which is someone else's code, in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from specdec.errors import SpecdecError

_REMEDY = "Change the messages, or pass plain text with chat=False."


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]
) -> str:
    """The text of a conversation, ending where the assistant's answer starts."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise SpecdecError("A chat must be a list with at least one message.")
    for message in messages:
        _check_message(message)
    try:
        return _compile(template).render(
            special_tokens,
            messages=[dict(message) for message in messages],
            add_generation_prompt=True,
            tools=None,
            documents=None,
        )
    except SpecdecError:
        raise
    except Exception as error:  # A template can fail in any way that Python can.
        cause = f"{type(error).__name__}: {error!s:.300}"
        raise SpecdecError(f"The model's chat template failed ({cause}). {_REMEDY}") from error


def _check_message(message: Any) -> None:
    """Templates print a missing field as nothing, so a misspelt key would lose the text."""
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str) or (content is None and message.get("tool_calls")):
            return
    raise SpecdecError(
        f"A message must look like {{'role': 'user', 'content': 'text'}}, not {message!r:.100}."
    )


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
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(template)
