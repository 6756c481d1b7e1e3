"""The flags that constrain an answer."""

import os
from typing import Any

from absl import flags

from specdec.cli import options
from specdec.errors import SpecdecError
from specdec.io.files import open_text
from specdec.processors import Choice, JsonSchema, Regex
from specdec.processors.constraints import LONGEST


def define(values: flags.FlagValues) -> None:
    options.define(
        values, "text", "json_schema", "Answer in JSON under this schema, or schema file."
    )
    options.define(values, "text", "regex", "Answer with a match of this regular expression.")
    options.define(values, "texts", "choice", "Answer with one of these strings.")


def processors(values: flags.FlagValues) -> list[Any]:
    makers: dict[str, Any] = {"json_schema": _schema, "regex": Regex, "choice": Choice}
    given = [name for name in makers if values[name].value is not None]
    if len(given) > 1:
        raise SpecdecError(f"--{given[0]} and --{given[1]} both constrain the answer. Give one.")
    return [makers[name](values[name].value) for name in given]


def _schema(source: str) -> JsonSchema:
    if source.lstrip().startswith("{"):
        return JsonSchema(source)
    try:
        with open(os.path.expanduser(source), "rb") as file, open_text(file, source) as text:
            content = text.read(LONGEST + 1)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not valid UTF-8"
        raise SpecdecError(
            f"Cannot read the schema {source!r:.200}: {reason}. Give a file, or the JSON itself."
        ) from None
    if len(content) > LONGEST:
        raise SpecdecError(f"{source} has over {LONGEST:,} characters. Shorten the schema.")
    try:
        return JsonSchema(content)
    except SpecdecError as error:
        raise SpecdecError(f"{source}: {error}") from None
