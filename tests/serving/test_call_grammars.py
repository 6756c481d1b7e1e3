"""Whatever a format's grammar allows is parsed as what was asked for. Nothing here compiles."""

import json
import random
import types

import jsonschema
import numpy as np
import pytest

from specdec import ModelInfo, Reply
from specdec.processors import Grammar, JsonSchema
from specdec.processors.matching import Compiled, Matcher
from specdec.processors.reasoning import fitted
from specdec.serving.call_grammars import call_grammar
from specdec.serving.errors import ApiError
from specdec.serving.parameters import ChatParameters
from tests.text.test_replies import FAMILIES, parsed, tokenizer_of

HELLO = [{"role": "user", "content": "Hi"}]
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"enum": [1, "a"]}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": ["string", "null"]},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 7}},
        "unit": {"enum": ["1", "two"]},
        "node": {"$ref": "#/$defs/node"},
        "wet": {"type": "boolean"},
    },
    "required": ["days", "unit"],
    "additionalProperties": False,
    "$defs": {"node": NODE},
}
ANSWER = {"type": "object", "properties": {"n": {"enum": [1]}}, "required": ["n"]}


def tool(name, schema=SCHEMA, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


TOOLS = [tool("f"), tool("f2", None)]


def syntax_of(tokenizer, tools=TOOLS):
    return tokenizer.syntax(tokenizer.encode_chat(HELLO, {"tools": tools}), {"tools": tools})


def grammar_of(tokenizer, content=None, **given):
    parameters = ChatParameters.parse(json.dumps({"messages": HELLO, "tools": TOOLS} | given))
    syntax = syntax_of(tokenizer, parameters.tools)
    return fitted(call_grammar(parameters, syntax, content), syntax)


def matcher_of(tokenizer, grammar):
    info = ModelInfo(tokenizer=tokenizer)
    target = types.SimpleNamespace(info=info, vocab_size=len(tokenizer.vocabulary))
    return Matcher(Compiled(grammar.lark, "It", target, [tokenizer.eos_id]))


def allowed(matcher, answer):
    bits = matcher.allowed(np.array(answer, np.int32)).view(np.uint8)
    return np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()


def replies(tokenizer, grammar, count=25):
    """Random walks, which favour the tokens that end something."""
    matcher, rng = matcher_of(tokenizer, grammar), random.Random(0)
    ending = {*tokenizer.added_ids, *tokenizer.encode('"]}')}
    exponents = {*tokenizer.encode("eE")}
    for _ in range(count):
        answer, favoured = [], []
        while answer[-1:] != [tokenizer.eos_id]:
            options = allowed(matcher, answer)
            if len(options) < 100 and exponents <= {*options}:  # It would overflow a float.
                options = sorted({*options} - exponents)
            if len(options) > 100 and not favoured and rng.random() < 0.3:
                favoured = tokenizer.encode("</parameter>")
            weights = [len(options) ** 0.8 if token in ending else 1 for token in options]
            wish = favoured.pop(0) if favoured else None
            answer += [wish] if wish in options else rng.choices(options, weights)
            assert len(answer) < 5000
        assert matcher.error(answer) is None
        yield parsed(tokenizer, answer[:-1], tools=TOOLS)


def names(reply):
    for call in reply.tool_calls:
        jsonschema.validate(call.arguments, SCHEMA if call.name == "f" else {"const": {}})
    return tuple(call.name for call in reply.tool_calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_forced_calls_are_valid(family):
    tokenizer = tokenizer_of(family)
    required = [*replies(tokenizer, grammar_of(tokenizer, tool_choice="required"))]
    assert {reply.content for reply in required} == {""} and all(map(names, required))
    assert {name for reply in required for name in names(reply)} == {"f", "f2"}
    assert any(reply.reasoning for reply in required)
    assert (max(map(len, map(names, required))) > 1) == (family not in ("llama", "harmony"))
    choice = {"type": "function", "function": {"name": "f"}}
    named = replies(tokenizer, grammar_of(tokenizer, tool_choice=choice), 8)
    assert set(map(names, named)) == {("f",)}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_chooses_between_words_and_one_strict_call(family):
    tokenizer = tokenizer_of(family)
    free = replies(tokenizer, grammar_of(tokenizer, parallel_tool_calls=False))
    assert {len(names(reply)) for reply in free} == {0, 1}
    formatted = [*replies(tokenizer, grammar_of(tokenizer, JsonSchema(ANSWER)))]
    found = {(reply.content, bool(names(reply))) for reply in formatted}
    assert found == {('{"n": 1}', False), ("", True)}


@pytest.mark.parametrize("kind", ["special", "token", "text"])
def test_a_constraint_starts_after_the_reasoning(kind):
    def accepts(written, opening, constraint=JsonSchema(ANSWER)):  # noqa: B008
        tokenizer = tokenizer_of("json", kind, opening=opening)
        matcher = matcher_of(tokenizer, fitted(constraint, syntax_of(tokenizer, None)))
        answer = tokenizer.encode(written)
        is_whole = matcher.error(answer) is None and tokenizer.eos_id in allowed(matcher, answer)
        assert not is_whole or parsed(tokenizer, written) in (Reply(x, y) for x, y in expected)
        return is_whole

    expected = [('{"n": 1}', ""), ('{"n": 1}', "Hm"), ("", "Hm")]
    answers = '{"n": 1}', 'Hm</think>\n\n{"n": 1}', '<think>Hm</think>{"n": 1}'
    assert [accepts(x, "") for x in answers] == [True, False, True]
    assert [accepts(x, "<think>\n") for x in answers[:2]] == [False, True]
    assert [accepts(x, "<think></think>") for x in answers] == [True, False, False]
    own = Grammar('start: "Hm" ' + ('"</think>"' if kind == "text" else "</think>"))
    assert accepts("Hm</think>", "<think>", own)


@pytest.mark.parametrize(
    ("family", "schema", "cause"),
    [
        ("json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("xml", {"type": "string", "maxLength": 2}, "maxLength"),
        ("gemma", {"type": "array", "minItems": 2}, "minItems"),
        ("gemma", {"const": [1]}, "constant list"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(family, schema, cause):
    tokenizer, schema = tokenizer_of(family), {"properties": {"x": schema}}
    with pytest.raises(ApiError, match=cause) as caught:
        grammar_of(tokenizer, tools=[tool("g", None), tool("f", schema)])
    assert caught.value.param == "tools.1.function.parameters"
    loose = grammar_of(tokenizer, tools=[tool("f", schema, False)], tool_choice="required")
    assert all(reply.tool_calls and not reply.content for reply in replies(tokenizer, loose, 5))
