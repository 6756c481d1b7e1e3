"""Constraints on the whole text of an answer. Each is a grammar for llguidance."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from specdec.errors import SpecdecError, check_type
from specdec.processors import json_schema
from specdec.processors.matching import summary

LONGEST = 1 << 20


@dataclasses.dataclass(frozen=True)
class Grammar:
    """The answer is a text of a context-free grammar.

    Attributes:
        lark: The grammar in llguidance's form of Lark, with a rule `start`. Every constraint has
            it, and `%lark { ... }` makes it part of a larger one.
    """

    lark: str

    def __post_init__(self) -> None:
        self._set("The grammar", _checked("A grammar", self.lark))

    def _set(self, name: str, lark: str) -> None:
        from llguidance import LLMatcher

        if error := LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(_checked(name, lark))):
            raise SpecdecError(f"{name} cannot be enforced: {summary(error)}")
        object.__setattr__(self, "lark", lark)


class Regex(Grammar):
    """The answer matches a regular expression in full.

    Args:
        pattern: In the syntax of Rust's `regex`, which has no lookarounds or backreferences. As in
            Python, `\\d` and `\\w` cover all of Unicode.
    """

    pattern: str

    def __init__(self, pattern: str) -> None:
        from llguidance import regex_to_lark

        object.__setattr__(self, "pattern", _checked("A regular expression", pattern))
        self._set("The regular expression", f"start: /{regex_to_lark(pattern or '(?:)', '')}/")


class Choice(Grammar):
    """The answer is one of some strings.

    Args:
        choices: Each is taken literally, leading spaces included.
    """

    def __init__(self, choices: Sequence[str]) -> None:
        is_list = isinstance(choices, list | tuple) and len(choices) > 0
        if not is_list or not all(isinstance(choice, str) for choice in choices):
            raise SpecdecError(f"Choice takes a list of one or more strings, not {choices!r:.60}.")
        options = " | ".join(json.dumps(_checked("A choice", choice)) for choice in choices)
        self._set("The choice", f"start: CHOICE\nCHOICE: {options}")


class JsonSchema(Grammar):
    """The answer is JSON that is valid under a schema, on one line, spaced as by `json.dumps`.

    Args:
        schema: A dict, or its JSON text. A keyword that cannot be enforced is refused.
    """

    def __init__(self, schema: Any) -> None:
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema)
            parsed = json.loads(_checked("The schema", text), parse_constant=_refuse_constant)
        except SpecdecError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise SpecdecError(f"The schema is not JSON: {error}.") from None
        for each in json_schema.translations(parsed):
            self._set("The schema", f"start: %json {json.dumps(each)}")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it has {name}")


def _checked(name: str, text: str) -> str:
    check_type(name, text, str, "a string")
    if len(text) > LONGEST:
        raise SpecdecError(f"{name} is too large: it has over {LONGEST:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SpecdecError(f"{name} has a lone surrogate, which no text can hold.") from None
    return text
