"""Writes a grammar for the assistant's whole turn, which leaves its reasoning free.

Qwen's XML and Gemma 4 do not write JSON, so they cannot enforce `allOf`, `oneOf`, a string's
`pattern`, `format` and length, or an object's number and patterns of keys. For Qwen that holds only
outside lists and nested objects, which are JSON. Gemma 4 also lacks an array's length and
`prefixItems`.
"""

import json

from specdec.errors import SpecdecError
from specdec.text.syntax import HARMONY, Syntax

TEXT = "/(?s:.*)/"
"""Any text. No token of a tag is text."""
literal = json.dumps
_LONGEST = 1 << 20


class Rules:
    """A grammar in llguidance's Lark, as it grows. The methods return expressions."""

    def __init__(self, syntax: Syntax) -> None:
        self.syntax, self._rules = syntax, list[str]()
        self._is_in_message = "<|message|>" in syntax.begun
        self._size = 0

    def add(self, body: str = "", option: str = "") -> str:
        """A rule without a body is to be `define`d later, so that it can be recursive."""
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{option}: {body}")
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[int(name[1:])] += body

    def nested(self, lark: str) -> str:
        self._size += len(lark)
        if self._size > _LONGEST:  # Before more of them are translated.
            raise SpecdecError(f"The schemas are too large, with over {_LONGEST:,} characters.")
        return self.add(f"%lark {{\n{lark}\n}}")

    def marker(self, marker: str) -> str:
        token = self.syntax.ids.get(marker)
        return literal(marker) if token is None else f"<[{token}]>"

    def until(self, marker: str) -> str:
        """Any text, and then the marker."""
        is_token = marker in self.syntax.ids
        own = f"{TEXT} {self.marker(marker)}"
        return f"({own})" if is_token else self.add(own, "[lazy]")

    def header(self, channel: str) -> str:
        """For gpt-oss."""
        return f"{self.marker('<|channel|>')} {channel} {self.marker('<|message|>')}"

    def message(self, channel: str) -> str:
        """One of gpt-oss's that another follows."""
        return f"{self.header(literal(channel))} {self._next_message()}"

    def words(self, body: str) -> str:
        """`body` as the content."""
        if self.syntax.calls is not HARMONY or self._is_in_message:
            return body
        channel = f'"final" (" " {self.marker("<|constrain|>")} "json")?'
        return f"{self.header(channel)} {body}"

    def turn(self, *options: str) -> str:
        """The grammar of any reasoning, followed by one of `options`."""
        start = f"start: {self._reasoning()} ({' | '.join(options)})"
        return "\n".join([start, *self._rules])

    def _reasoning(self) -> str:
        syntax, tags = self.syntax, self.syntax.thinking
        if syntax.calls is HARMONY:
            return "" if self._is_in_message else f"({self.message('analysis')})?"
        if tags is None or (tags.closing in syntax.begun and not syntax.starts_in_reasoning):
            return ""
        rest = rf"{self.until(tags.closing)} /\n\n?/?"
        return rest if syntax.starts_in_reasoning else f"({self.marker(tags.opening)} {rest})?"

    def _next_message(self) -> str:
        return f'{self.until("<|end|>")} {self.marker("<|start|>")} "assistant"'


def after_reasoning(lark: str, syntax: Syntax) -> str:
    """A grammar whose content follows `lark`."""
    rules = Rules(syntax)
    return rules.turn(rules.words(rules.nested(lark)))


def names_reasoning(lark: str, syntax: Syntax) -> bool:
    """Whether a grammar has the tag that ends the reasoning, and so covers the whole turn."""
    tag = syntax.thinking.closing if syntax.thinking else "<|message|>"
    return tag in lark or Rules(syntax).marker(tag) in lark
