"""Finds a record's fields by name, ignoring letter case and spacing."""

import decimal
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

ID_FIELDS = ("question_id", "task_id", "id")
CATEGORY_FIELD = "category"


class BadRecord(Exception):
    """What is wrong with a record, and the remedy. The reader adds the file and the line."""


class Number(float):
    """A JSON number that prints as it was written, so that 2.50 does not become 2.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    @classmethod
    def of(cls, value: decimal.Decimal) -> "Number":
        """For a parser that keeps a number's digits, but not its notation."""
        is_plain = -20 <= int(value.as_tuple().exponent) <= 0
        return cls(format(value, "f" if is_plain else "e").replace("e+", "e"))


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # How pandas writes an empty cell.
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


class Fields:
    """A JSON object or a CSV row. Unlike a dict, it keeps names that repeat."""

    def __init__(self, pairs: Sequence[tuple[str, Any]], *, from_table: bool = False) -> None:
        self.pairs = pairs
        self.from_table = from_table

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fields) and self.pairs == other.pairs

    def has(self, *names: str) -> bool:
        """Whether one of these fields is there, even if it is blank."""
        return not {plain_name(key) for key, _ in self.pairs}.isdisjoint(map(plain_name, names))

    def get(self, name: str) -> Any:
        """The field's value, or None if it is missing or blank."""
        name = plain_name(name)
        values = [v for key, v in self.pairs if plain_name(key) == name and not is_blank(v)]
        if any(value != values[0] for value in values[1:]):
            raise BadRecord(f"two fields are called {name!r}. Rename or remove one")
        return values[0] if values else None

    def only(self, names: Sequence[str]) -> tuple[str, Any]:
        """The name and value of the one field among `names` that is filled."""
        filled = [(name, value) for name in names if (value := self.get(name)) is not None]
        if any(value != filled[0][1] for _, value in filled[1:]):
            both = " and ".join(repr(name) for name, _ in filled)
            raise BadRecord(f"the record has {both}. Choose one with the `field` option")
        if filled:
            return filled[0]
        keys = [key for key, _ in self.pairs]
        for name in names:
            if self.has(name):
                raise BadRecord(f"{name!r} is empty. Fill it in, or remove the record")
        raise BadRecord(
            f"the record has no {alternatives(names)}, only {keys!r:.200}. "
            "Choose one with the `field` option"
        )


def alternatives(names: Sequence[str]) -> str:
    return " or ".join(map(repr, names))


def as_plain(value: Any) -> Any:
    """`value` with dicts in place of `Fields`."""
    if isinstance(value, Number):
        return float(value)
    if isinstance(value, Fields):
        value = dict(value.pairs)
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    return [as_plain(item) for item in value] if isinstance(value, list) else value


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise BadRecord(f"the text has half of a character, {half}. Remove it") from error
    return text
