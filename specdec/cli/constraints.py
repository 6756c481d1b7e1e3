"""The flags that constrain an answer."""

from typing import Any

from absl import flags

from specdec.cli import options
from specdec.errors import SpecdecError
from specdec.io.files import read_given
from specdec.processors import Choice, JsonSchema, Regex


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
    content = read_given("schema", source)
    try:
        return JsonSchema(content)
    except SpecdecError as error:
        raise SpecdecError(f"{source}: {error}") from None
