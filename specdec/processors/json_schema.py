"""Rewrites a JSON schema for llguidance. All that is valid under the result was valid before."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from specdec.errors import SpecdecError, check_type

Schema = dict[str, Any]

_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_IDLE = {
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
"""Keywords that llguidance refuses, and their values that constrain nothing."""
_LOOKAHEADS = {
    r"^(?!\.)(?!.*\.\.)": r"^[^.]+(\.[^.]+)*$",
    r"^(?!^[-+.]*$)": r"[^-+.]",
}
"""How zod's email and pydantic's Decimal begin, and a pattern that asks for as much."""
_TYPES = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
}
_TYPE_OF = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_INSIDE = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINING = ("anyOf", "oneOf", "allOf", "$ref")
_MOST_DEPTH = 60


def translations(schema: Any) -> Iterator[Schema]:
    """Schemas that llguidance must accept in turn. The last is the one to enforce."""
    root = {} if schema is True else schema
    check_type("A schema", root, dict, "an object or true")
    parts = [*_parts(root, 0)]
    for part in parts:
        _simplify(part, root)
    root["x-guidance"] = _SPACING
    if not any(map(_intersects, parts)):
        if any("oneOf" in part for part in parts):
            yield root  # Options that overlap would seem exclusive once they are narrowed.
        for part in parts:
            _narrow(part)
    yield root


def _parts(schema: Any, depth: int) -> Iterator[Schema]:
    if depth > _MOST_DEPTH:
        raise SpecdecError(f"The schema is too large: it has over {_MOST_DEPTH} levels.")
    if isinstance(schema, dict):
        yield schema
        named = [schema[key] for key in _BY_NAME if isinstance(schema.get(key), dict)]
        children = [child for each in named for child in each.values()]
        for value in map(schema.get, (*_INSIDE, *_COMBINING)):
            children += value if isinstance(value, list) else [value]
        for child in children:
            yield from _parts(child, depth + 1)


def _simplify(part: Schema, root: Schema) -> None:
    """Says the same without the keywords that llguidance lacks, where that is possible."""
    for key, values in _IDLE.items():
        if key in part and part[key] in values:
            del part[key]
    if part.get("format") not in _FORMATS:  # To JSON Schema, an unknown format is an annotation.
        part.pop("format", None)
    # llguidance lets a whole bound itself through if the other bound is less than 1 away.
    for key, inward in (("exclusiveMinimum", 1e-9), ("exclusiveMaximum", -1e-9)):
        is_number = type(part.get(key)) in (int, float) and part.get("type") != "integer"
        if is_number and abs(part[key]) < 1e6 and part[key] % 1 == 0:
            part[key] += inward
    for start, same in _LOOKAHEADS.items():
        if str(part.get("pattern")).startswith(start) and "allOf" not in part:
            part["pattern"] = "^" + part["pattern"].removeprefix(start)
            part["allOf"] = [{"pattern": same}]
    with contextlib.suppress(AttributeError, LookupError, TypeError):  # llguidance will judge it.
        # It cannot see through references, which pydantic's tagged unions have.
        options = [_followed(option, root) for option in part["oneOf"]]
        pairs = itertools.combinations(options, 2)
        if "anyOf" not in part and len(options) <= 256 and all(_differ(*x, root) for x in pairs):
            part["anyOf"] = part.pop("oneOf")
    names = part.get("propertyNames")
    if isinstance(names, dict) and not part.keys() & {"properties", "patternProperties"}:
        with contextlib.suppress(LookupError, TypeError, ValueError):  # It is then refused.
            names = dict(_followed(names, root))
            values = part.get("additionalProperties", True)
            (key,) = names.keys() - {"type", "title", "description"}
            if key == "enum":
                part["properties"] = dict.fromkeys(names["enum"], values)
            else:
                part["patternProperties"] = {names["pattern"]: values}
            part["additionalProperties"] = False
            del part["propertyNames"]


def _followed(schema: Any, root: Schema) -> Any:
    """What a lone reference into the root's definitions stands for."""
    if isinstance(schema, dict) and schema.keys() - {"title", "description"} == {"$ref"}:
        match str(schema["$ref"]).split("/"):
            case ["#", folder, name]:
                return root[folder][name]
    return schema


def _differ(first: Schema, second: Schema, root: Schema | None) -> bool:
    """Whether they surely share no value, by type, by constants or by a required tag."""
    if "$ref" in first or "$ref" in second:  # Older drafts ignore what stands beside it.
        return False
    ours, theirs = ([x["const"]] if "const" in x else x.get("enum") for x in (first, second))
    if ours and theirs:
        return not any(value in theirs for value in ours)
    if not (shared := _types(first) & _types(second)):
        return True
    if shared != {"object"} or root is None:
        return False
    tags = {*first.get("required", ())} & {*second.get("required", ())}
    own, other = (
        {tag: _followed(x["properties"].get(tag, {}), root) for tag in tags}
        for x in (first, second)
    )
    return any(_differ(own[tag], other[tag], None) for tag in tags)


def _types(part: Schema) -> set[str]:
    """Those that a valid value can have, where integers count as numbers."""
    names = part.get("type", [*_TYPES, "boolean", "null"])
    if "enum" in part or "const" in part:
        names = [_TYPE_OF.get(type(x), "number") for x in part.get("enum", [part.get("const")])]
    return {x.replace("integer", "number") for x in ([names] if isinstance(names, str) else names)}


def _intersects(part: Schema) -> bool:
    """Whether an object may have to satisfy two schemas, which narrowing could set at odds."""
    options = part.get("allOf")
    count = sum(key in part for key in _COMBINING) + bool(part.keys() & _TYPES["object"])
    return count > 1 or (isinstance(options, list) and len(options) > 1)


def _narrow(part: Schema) -> None:
    """Asks for what the schema describes. A model would otherwise be free to write anything."""
    if not part.keys() & {"type", "enum", "const", *_COMBINING} and (
        types := [name for name, keys in _TYPES.items() if keys & part.keys()]
    ):
        part["type"] = types
    properties, required = part.get("properties"), part.get("required", [])
    if properties and isinstance(properties, dict) and isinstance(required, list):
        is_complete = all(str(name) in properties for name in required)
        if is_complete and "minProperties" not in part:
            part.setdefault("additionalProperties", False)
