"""Translates a tool's schema for the two formats whose arguments are not JSON."""

from collections.abc import Iterator
from typing import Any

from specdec.errors import SpecdecError, check_type
from specdec.processors import JsonSchema
from specdec.text.call_bodies import GEMMA_QUOTE, value_at
from specdec.text.turn_grammar import Rules, literal

Schema = dict[str, Any]

_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_BEYOND = {
    "any": {"allOf", "oneOf", "not", "if"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "array": {"prefixItems", "minItems", "maxItems", "contains"},
    "object": {"patternProperties", "propertyNames", "minProperties", "maxProperties"},
}
"""Keywords that are enforced only in JSON."""
_IDLE = {"type", "title", "description", "default", "examples", "$schema", "$defs", "definitions"}
_MOST_OPTIONS = 10_000


class _Arguments:
    """Without `is_strict`, a keyword that cannot be enforced is left out."""

    def __init__(self, rules: Rules, root: Schema, is_strict: bool) -> None:
        JsonSchema(root)  # So the schema is well formed, and of a bounded depth.
        self._rules, self._root, self._is_strict = rules, root, is_strict
        self._steps = 0

    def _options(self, schema: Any) -> Iterator[Schema]:
        """Schemas of one type or one constant each, of which a value must satisfy one."""
        waiting = [schema]
        while waiting:
            self._steps += 1
            if self._steps > _MOST_OPTIONS:
                raise SpecdecError("The schema is too large.")
            if (each := waiting.pop()) is False:
                continue
            each = {} if each is True else each
            check_type("What a $ref or items gives", each, dict, "a schema")
            self._check(each, "any")
            if key := next((x for x in ("$ref", "anyOf", "oneOf") if x in each), None):
                if beside := each.keys() - _IDLE - {key}:
                    self._refuse(f"{min(beside)} beside {key}")
                own = each[key]
                waiting += [value_at(self._root, *own.split("/")[1:])] if key == "$ref" else own
            elif "const" in each or "enum" in each:
                yield from ({"const": x} for x in each.get("enum", [each.get("const")]))
            else:
                kinds = each.get("type", ["object"] if "properties" in each else _TYPES)
                for kind in [kinds] if isinstance(kinds, str) else kinds:
                    yield each | {"type": kind}

    def _properties(self, schema: Schema) -> dict[str, tuple[Any, bool]]:
        """The schema of each named property, and whether it is required."""
        self._check(schema, "object")
        required, others = schema.get("required", []), schema.get("additionalProperties", True)
        named = schema.get("properties", {})
        return {x: (named.get(x, others), x in required) for x in (*named, *required)}

    def _json(self, schema: Schema) -> str:
        keys = ("$defs", "definitions") if '"$ref"' in literal(schema) else ()
        shared = {key: self._root[key] for key in keys if key in self._root}
        if '"$ref": "#"' in literal([schema, shared]):
            raise SpecdecError("A $ref to the whole schema cannot be enforced. Move it to $defs.")
        return self._rules.nested(JsonSchema(schema | shared).lark)

    def _check(self, schema: Schema, kind: str) -> None:
        for keyword in sorted(schema.keys() & _BEYOND[kind]):
            self._refuse(keyword)

    def _refuse(self, what: str) -> None:
        if self._is_strict:
            raise SpecdecError(
                f"{what} cannot be enforced in this model's format of calls. Leave it out, or "
                "turn strict off."
            )


class XmlArguments(_Arguments):
    """A string is raw text, and any other value is JSON."""

    def arguments(self) -> str:
        return _either([self._parameters(x) for x in self._options(self._root)])

    def _parameters(self, schema: Schema) -> str:
        if not (named := self._properties(schema)):
            if (others := schema.get("additionalProperties", True)) is False:
                return '""'
            return rf'("<parameter=" /[^>\n]+/ ">\n" {self._value(others)})*'
        return " ".join(
            rf'({literal(f"<parameter={name}>")} "\n" {self._value(own)}){"" if needed else "?"}'
            for name, (own, needed) in named.items()
            if own is not False
        )

    def _value(self, schema: Any) -> str:
        options = list(self._options(schema))
        if strings := [x for x in options if x.get("type") == "string"]:
            self._check(strings[0], "string")
            # Raw text could spell any other option's type, without keeping to its keywords.
            for other in (x for x in options if x.get("type") not in ("string", "null")):
                if keywords := other.keys() - _IDLE:
                    self._refuse(f"{min(keywords)} beside a string")
            return rf'{self._rules.until("</parameter>")} "\n"'
        values = [
            literal(x["const"]) if isinstance(x.get("const"), str) else self._json(x)
            for x in options
        ]
        return rf'{_either(values)} "\n</parameter>" "\n"'


class GemmaArguments(_Arguments):
    """JSON without spaces, with bare keys in their alphabet's order, and a token for a quote."""

    def arguments(self) -> str:
        self._names: dict[str, str] = {}
        return self._value(self._root)

    def _value(self, schema: Any) -> str:
        if (key := literal(schema)) not in self._names:  # A $ref may lead back here.
            name = self._names[key] = self._rules.add()
            body = '"null"'  # For a rule that stays unused, if the translation fails.
            try:
                body = _either([self._option(x) for x in self._options(schema)])
            finally:
                self._rules.define(name, body)
        return self._names[key]

    def _option(self, schema: Schema) -> str:
        quote, kind = self._rules.marker(GEMMA_QUOTE), schema.get("type")
        if isinstance(constant := schema.get("const"), str):
            return f"{quote} {literal(constant)} {quote}"
        if isinstance(constant, list | dict):
            raise SpecdecError("A constant list or object cannot be enforced in Gemma's calls.")
        if kind == "string":
            self._check(schema, kind)
            return f"{quote} {self._rules.until(GEMMA_QUOTE)}"
        if kind == "array":
            self._check(schema, kind)
            return _listed("[]", self._value(schema.get("items", True)))
        return self._object(schema) if kind == "object" else self._json(schema)

    def _object(self, schema: Schema) -> str:
        if not (named := self._properties(schema)):
            if (others := schema.get("additionalProperties", True)) is False:
                return '"{" "}"'
            return _listed("{}", rf'/[\w.-]+/ ":" {self._value(others)}')
        # From the last property back: those that are left, at the start and after another.
        first = later = '""'
        for name in sorted(named, key=str.lower, reverse=True):
            own, needed = named[name]
            if set(name) & set('{}[],:"'):
                raise SpecdecError(f"The name {name!r:.60} cannot be written in Gemma's calls.")
            if own is not False:
                pair = f'{literal(name)} ":" {self._value(own)} {later}'
                first = self._rules.add(pair if needed else f"{pair} | {first}")
                later = self._rules.add(f'"," {pair}' if needed else f'"," {pair} | {later}')
        return f'"{{" {first} "}}"'


def _either(options: list[str]) -> str:
    if not options:
        raise SpecdecError("The schema has a value that nothing satisfies.")
    return f"({' | '.join(options)})"


def _listed(brackets: str, item: str) -> str:
    return f'"{brackets[0]}" ({item} ("," {item})*)? "{brackets[1]}"'
