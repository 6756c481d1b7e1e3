"""Reads what stands between the tags of a tool call. A malformed body raises `ValueError`."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from specdec.text.replies import ToolCall

Tools = Mapping[str, Any]
"""The schema of each function's arguments, by its name."""

GEMMA_QUOTE = '<|"|>'
_DECODER = json.JSONDecoder(strict=False)  # Models put real line breaks into strings.
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As Jinja prints them.
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def json_objects(body: str, tools: Tools) -> list[ToolCall]:
    """`{"name": "f", "arguments": {...}}`, a list of those, or several with semicolons."""
    found, rest = [], body.strip()
    while rest:
        value, end = _DECODER.raw_decode(rest)
        found += value if isinstance(value, list) else [value]
        rest = rest[end:].lstrip("; \n")
    if not found or not all(isinstance(each, dict) for each in found):
        raise ValueError("not an object")
    return [_call(x.get("name"), x.get("arguments", x.get("parameters", {}))) for x in found]


def name_then_json(body: str, tools: Tools) -> list[ToolCall]:
    """`f[ARGS]{...}`, which may have `[CALL_ID]id` after the name."""
    name, _, arguments = body.partition("[ARGS]")
    return [_call(name.partition("[CALL_ID]")[0].strip(), arguments)]


def xml(body: str, tools: Tools) -> list[ToolCall]:
    """`<function=f><parameter=x>1</parameter></function>`. Only the schema tells 1 from "1"."""
    name, rest = _groups(r"<function=([^>\n]+)>(.*)</function>", body)
    *parameters, after = re.split(r"</parameter>(?=\s*(?:<parameter=|\Z))", rest)
    if after.strip():
        raise ValueError("a parameter is open")
    schema, arguments = tools.get(name), {}
    for parameter in parameters:
        key, text = _groups(r"\s*<parameter=([^>\n]+)>\n?(.*)", parameter, strip=False)
        own = value_at(schema, "properties", key)
        arguments[key] = _typed(text.removesuffix("\n"), types_of(own, schema))
    return [_call(name, arguments)]


def gemma(body: str, tools: Tools) -> list[ToolCall]:
    """`call:f{x:1,y:<|"|>text<|"|>}`: JSON with bare keys, and with a token for a quote."""
    name, arguments = _groups(r"call:([^{]+)(\{.*)", body)

    def with_keys(part: str) -> str:
        part = re.sub(r"(?<=[:,\[])None\b(?!:)", "null", part)
        return re.sub(r'(?<=[{,])([^{}\[\],:"]+):', lambda x: f"{json.dumps(x[1].strip())}:", part)

    parts = enumerate(arguments.split(GEMMA_QUOTE))
    return [_call(name, "".join(json.dumps(x) if i % 2 else with_keys(x) for i, x in parts))]


def harmony(body: str, tools: Tools) -> list[ToolCall]:
    """A whole message, whose header has `to=functions.f` before or after its channel."""
    header, _, arguments = body.partition("<|message|>")
    (name,) = _groups(r".*?to=(?:functions\.)?([^\s<]+).*", header)
    return [_call(name, arguments)]


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema names. Integers count as numbers."""
    found, waiting, seen = set(), [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(), Mapping) or id(each) in seen:
            continue
        seen.add(id(each))
        found |= {"number" if x == "integer" else str(x) for x in _listed(each.get("type"))}
        values = _listed(each.get("enum")) + ([each["const"]] if "const" in each else [])
        found |= {_TYPES.get(type(value), "object") for value in values}
        waiting += [x for key in ("anyOf", "oneOf", "allOf") for x in _listed(each.get(key))]
        if "$ref" in each:
            waiting.append(value_at(root, *str(each["$ref"]).split("/")[1:]))
    return found


def _typed(text: str, types: set[str]) -> Any:
    with contextlib.suppress(ValueError):
        value = _DECODER.decode(_PYTHON.get(text.strip(), text))
        if not isinstance(value, str) and ("string" not in types or _TYPES[type(value)] in types):
            return value
    return text


def _call(name: Any, arguments: Any) -> ToolCall:
    arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    json.dumps(arguments, allow_nan=False)  # Python reads NaN, which no client would.
    return ToolCall(name, arguments)


def _groups(pattern: str, text: str, strip: bool = True) -> tuple[str, ...]:
    if not (found := re.fullmatch(pattern, text.strip() if strip else text, re.DOTALL)):
        raise ValueError("not a call")
    return found.groups()


def value_at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
