"""The grammar that enforces `tool_choice`, `strict` and `parallel_tool_calls` in each format."""

from collections.abc import Callable
from typing import Any

from specdec.errors import SpecdecError
from specdec.processors import Grammar, JsonSchema
from specdec.serving.argument_grammars import GemmaArguments, XmlArguments
from specdec.serving.errors import ApiError, unsupported
from specdec.serving.parameters import ChatParameters
from specdec.text import syntax as formats
from specdec.text.syntax import Syntax
from specdec.text.turn_grammar import TEXT, Rules, literal

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def call_grammar(
    parameters: ChatParameters, syntax: Syntax | None, content: Grammar | None
) -> Grammar | None:
    """For a request with tools, whose words follow `content` if the model writes any."""
    demand = parameters.tool_demand
    if syntax is None or syntax.calls is None:
        if demand:
            raise unsupported(demand, f"{demand} for the tool calls of this model's chat template")
        return content
    if not (demand or content):
        return None
    rules, named = Rules(syntax), parameters.named_tool
    calls = [
        _call(rules, tool["function"], f"tools.{index}.function.parameters")
        for index, tool in enumerate(parameters.tools)
        if named in (None, tool["function"]["name"])
    ]
    is_parallel = parameters.parallel_tool_calls and named is None
    opening, rest = _layout(rules, rules.add(" | ".join(calls)), is_parallel)
    options = [f"{opening} {rest}"]
    if parameters.tool_choice == "auto" and content:
        options.append(rules.words(rules.nested(content.lark)))
    elif parameters.tool_choice == "auto":
        options = _with_words(rules, opening, rest)
    return Grammar(rules.turn(*options))


def _with_words(rules: Rules, opening: str, rest: str) -> list[str]:
    """Words alone, or calls, which may follow some."""
    calls = rules.syntax.calls
    assert calls is not None
    if calls is formats.HARMONY:
        return [rules.words(TEXT), f"({rules.message('commentary')})? {rest}"]
    if calls is formats.LLAMA:
        return [r"/\s*[^{\s](?s:.*)/", f"{opening} {rest}"]
    return [TEXT, f"{rules.until(calls.opening)} {rest}"]


def _layout(rules: Rules, call: str, is_parallel: bool) -> tuple[str, str]:
    """What opens the calls, and all that follows it."""
    calls = rules.syntax.calls
    assert calls is not None
    opening = rules.marker(calls.opening)

    def repeated(one: str, separator: str) -> str:
        return f"{one} ({separator} {one})*" if is_parallel else one

    if calls is formats.HARMONY:  # It and Llama are trained to make one call a turn.
        return "", call
    if calls is formats.LLAMA:
        return f"{opening}?", call
    if calls is formats.MISTRAL_LIST:
        return opening, '" "? "[" ' + repeated(call, '", "') + ' "]"'
    if calls is formats.MISTRAL:
        return opening, repeated(call, opening)
    closing = rules.marker(calls.closing)
    if calls is formats.GEMMA:
        return opening, repeated(f"{call} {closing}", opening)
    return opening, repeated(rf'"\n" {call} "\n" {closing}', rf'"\n" {opening}')


def _call(rules: Rules, function: dict[str, Any], param: str) -> str:
    """A schema that cannot be enforced is refused if it is strict, and else only advice."""
    calls, name, is_strict = rules.syntax.calls, function["name"], bool(function.get("strict"))
    schema = {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
    translate: Callable[[Any], str] = {
        formats.QWEN_XML: lambda x: XmlArguments(rules, x, is_strict).arguments(),
        formats.GEMMA: lambda x: GemmaArguments(rules, x, is_strict).arguments(),
    }.get(calls or formats.HERMES, lambda x: rules.nested(JsonSchema(x).lark))
    try:
        arguments = translate(schema)
    except (SpecdecError, RecursionError) as error:
        if is_strict:
            raise ApiError(400, f"{param}: {error}", param) from None
        arguments = translate({"type": "object"})
    if calls is formats.QWEN_XML:
        return f'{literal(f"<function={name}>")} "\\n" {arguments} "</function>"'
    if calls is formats.GEMMA:
        return f'"call:" {literal(name)} {arguments}'
    if calls is formats.MISTRAL:
        own_id = ""
        if "[CALL_ID]" in rules.syntax.ids:
            own_id = f"({rules.marker('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{literal(name)} {own_id} {rules.marker('[ARGS]')} {arguments}"
    if calls is formats.HARMONY:
        channel = f'"commentary to=functions." {literal(name)} " " {rules.marker("<|constrain|>")}?'
        return rules.header(f'{channel} "json"') + f" {arguments}"
    # In JSON's own lexemes, since Llama's call and a JSON answer start alike.
    key = "parameters" if calls is formats.LLAMA else "arguments"
    parts = "{", '"name"', ": ", literal(name), ", ", literal(key), ": "
    return f'{" ".join(map(literal, parts))} {arguments} "}}"'
