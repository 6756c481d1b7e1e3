"""Fills a template such as `{instruction}\\n{input}` from the fields of a record."""

import re
import string
from typing import Any

from specdec.errors import SpecdecError
from specdec.io.prompts.fields import BadRecord, Fields, checked_text
from specdec.io.prompts.layouts import as_text

# A sign, a leading zero, a separator of thousands or a number's type, after any alignment.
_NUMBER_FORMAT = re.compile(r"(.?[<>^])?+[-+ #0].*|.*[,_](\.\d+)?|.*[bdeEfFgGnoxX%]")


class Template:
    """Python's format syntax, except that `{}` beside a named field stays as it is."""

    def __init__(self, text: Any) -> None:
        try:
            self._parts = list(string.Formatter().parse(text))
        except (TypeError, ValueError) as error:
            raise _refused(text, str(error)) from None
        self.names = [name for _, name, _, _ in self._parts if name]
        for _, name, spec, conversion in self._parts:
            if name == "" and (spec or conversion or not self.names):
                raise _refused(text, "it has braces with no name; double them to keep them")

    @property
    def only_field(self) -> str | None:
        """The field, if the template is nothing else."""
        return self.names[0] if self._parts == [("", *self.names[:1], "", None)] else None

    def fill(self, row: Fields) -> str:
        """A field may be empty, as long as another is not."""
        if self.names and all(row.get(name) is None for name in self.names):
            raise missing(self.names[0], row)
        return "".join(
            text + ("" if name is None else _field(row, name, spec, conversion) if name else "{}")
            for text, name, spec, conversion in self._parts
        )


def missing(name: str, row: Fields) -> BadRecord:
    keys = [key for key, _ in row.pairs]
    return BadRecord(
        f"{name!r} is missing or empty among {keys!r:.200}. Fill it in, or name other fields in "
        "the `prompt` and `answer` templates"
    )


def _refused(text: Any, reason: str) -> SpecdecError:
    return SpecdecError(f"{text!r:.60} is not a template ({reason}). Write it like '{{question}}'.")


def _field(row: Fields, name: str, spec: str | None, conversion: str | None) -> str:
    if (value := row.get(name)) is None:
        return ""
    if not isinstance(text := as_text(value), str):
        raise BadRecord(f"{name!r} is not text. Write it as a string")
    shown: Any = checked_text(text)
    try:
        # A table's numbers arrive as text, so the format decides too.
        is_number = "." in (spec or "") and not isinstance(value, str)
        if is_number or _NUMBER_FORMAT.fullmatch(spec or ""):
            shown = int(text) if text.strip().lstrip("+-").isdecimal() else float(text)
        return format(string.Formatter().convert_field(shown, conversion), spec or "")
    except ValueError as error:
        problem = f"{name!r} is {text!r:.60}, which does not fit its format ({error})"
        raise BadRecord(f"{problem}. Change the value or the template") from None
