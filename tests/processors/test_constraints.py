"""Constraints on the host: what they allow is valid, and what they cannot enforce is refused."""

import itertools
import json
import re
import types

import jsonschema
import numpy as np
import pytest
import tokenizers

from specdec import ModelInfo, SpecdecError
from specdec.processors import Choice, Grammar, JsonSchema, Regex
from specdec.processors.batching import prepare
from specdec.processors.matching import Matcher
from specdec.processors.token_bytes import token_bytes
from specdec.text.tokenizer import Tokenizer
from tests.processors.tiny import EOS, PIECES, SCHEMA, TABLE
from tests.text.test_detokenizer import built, byte_fallback, byte_level

EMAIL = r"^(?!\.)(?!.*\.\.)([a-z0-9_.]*)[a-z0-9_]@([a-z0-9][a-z0-9-]*\.)+[a-z]{2,}$"
PET = {
    "type": "object",
    "properties": {"kind": {"const": "pet"}, "legs": {"type": "integer", "maximum": 100}},
    "required": ["kind"],
}
SCHEMAS = {
    "strings": (
        {
            "properties": {
                'a "b".*': {"type": "string", "minLength": 1, "maxLength": 3},
                "code": {"type": "string", "pattern": r'^[^a-z]\d{2}.\\"$|x+y'},
                "day": {"type": "string", "format": "date"},
            },
            "additionalProperties": False,
        },
        {'a "b".*': "é\n", "code": 'A12b\\"', "day": "2024-02-29"},
    ),
    "numbers": (
        {
            "prefixItems": [
                {"type": "integer", "exclusiveMinimum": -13, "maximum": 207},
                {"type": "number", "minimum": -2, "maximum": 1},
            ],
            "items": {"type": ["number", "null"]},
            "maxItems": 4,
        },
        [-12, -1.5, 1e-07, None],
    ),
    "references": (
        {
            "$defs": {"pet": PET},
            "type": "array",
            "minItems": 1,
            "items": {"oneOf": [{"$ref": "#/$defs/pet"}, {"enum": [1, "a|b", [None]]}]},
        },
        [{"kind": "pet", "legs": -4}, "a|b", [None], {"kind": "pet"}],
    ),
    "any_object": ({"type": "object"}, {"a": [1, {"b": [[{"c": [[]]}]]}], "": {}}),
    "recursive": (
        {"properties": {"id": {"type": "integer"}, "below": {"items": {"$ref": "#"}}}},
        {"id": 1, "below": [{"below": [{"id": 2}]}, {}]},
    ),
    "tagged": (
        {
            "$defs": {"pet": PET, "car": PET | {"properties": {"kind": {"const": "car"}}}},
            "items": {"oneOf": [{"$ref": "#/$defs/pet"}, {"$ref": "#/$defs/car"}]},
            "minItems": 2,
        },
        [{"kind": "car"}, {"kind": "pet", "legs": 4}],
    ),
    "extended": (
        {"allOf": [PET, {"properties": {"age": {"type": "integer"}}, "required": ["age"]}]},
        {"kind": "pet", "age": 3},
    ),
    "generated": (
        {
            "$defs": {"size": {"enum": ["s", "l"], "title": "Size", "type": "string"}},
            "prefixItems": [
                {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5, "x-unit": "m"},
                {"type": "string", "pattern": EMAIL, "maxLength": 9},
                {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
                {"type": "string", "format": "path", "example": "a"},
                {"type": "array", "uniqueItems": False, "maxItems": 0},
                {"type": "object", "propertyNames": {"$ref": "#/$defs/size"}},
                {"type": "object", "propertyNames": {"pattern": "^a+$"}},
                {"type": "object", "propertyNames": {"type": "string"}},
            ],
            "minItems": 8,
        },
        [0.25, "a.b@c.de", "-1.5", "x", [], {"l": 1}, {"aa": 1}, {"b": 1}],
    ),
}


def model_of(tokenizer, spare=0):
    size = len(token_bytes(tokenizer)) + spare
    return types.SimpleNamespace(vocab_size=size, info=ModelInfo(tokenizer=tokenizer))


def _bytes_model():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip(alphabet, range(256), strict=True)), [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end>", "<stop>"])
    backend.add_tokens(["</think>"])
    return model_of(Tokenizer(backend))


BYTES, END, STOP, THOUGHT = _bytes_model(), 256, 257, 258
TEXT = BYTES.info.tokenizer


def matcher_of(constraint, model=BYTES, eos_ids=(END, STOP)):
    return Matcher(*prepare(model, [constraint], eos_ids))


def allowed(matcher, answer):
    words = matcher.allowed(np.array(answer, np.int32))
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).tolist()


def accepts(matcher, tokens, eos=END):
    return all(x in allowed(matcher, tokens[:i]) for i, x in enumerate([*tokens, eos]))


def random_texts(matcher, count):
    """Random walks, which favour the bytes that end a value."""
    rng, weights = np.random.default_rng(0), np.ones(BYTES.vocab_size)
    weights[TEXT.encode('"]},')] = 10
    for _ in range(count):
        answer = []
        while len(answer) < 300 and END not in (options := allowed(matcher, answer)):
            answer.append(rng.choice(options, p=weights[options] / weights[options].sum()))
        if len(answer) < 300:
            yield TEXT.decode(answer)


@pytest.mark.parametrize("name", SCHEMAS)
def test_all_that_a_schema_allows_is_valid(name):
    schema, example = SCHEMAS[name]
    matcher = matcher_of(JsonSchema(schema))
    assert accepts(matcher, TEXT.encode(json.dumps(example, ensure_ascii=False)))
    checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    texts = list(random_texts(matcher, 60))
    assert len(set(texts)) > 10
    for text in texts:
        checker.validate(json.loads(text))


def test_an_object_has_only_the_properties_that_its_schema_names():
    tokens = TEXT.encode('{"kind": "pet", "more": 1}')
    assert not accepts(matcher_of(JsonSchema(PET)), tokens)
    assert accepts(matcher_of(JsonSchema(PET | {"additionalProperties": True})), tokens)


@pytest.mark.parametrize("pattern", ["a|ab|abc", "^(ab)*c?$", "^a$|^b$", "", "a/?b{1,2}"])
def test_a_text_is_allowed_exactly_if_it_matches(pattern):
    matcher = matcher_of(Regex(pattern))
    for text in ("".join(x) for size in range(5) for x in itertools.product("abc/", repeat=size)):
        assert accepts(matcher, TEXT.encode(text)) == bool(re.fullmatch(pattern, text))


@pytest.mark.parametrize("marker", ["</think>", f"<[{THOUGHT}]>"])
def test_a_constraint_can_start_after_a_special_token(marker):
    inner = JsonSchema(PET).lark
    matcher = matcher_of(
        Grammar(f"start: /(.|\\n)*/ {marker} answer\nanswer: %lark {{\n{inner}\n}}")
    )
    for eos in (END, STOP):
        assert accepts(matcher, TEXT.encode('Hm {\n</think>{"kind": "pet"}'), eos)
    assert not accepts(matcher, TEXT.encode("Hm"))
    assert not accepts(matcher, TEXT.encode("Hm</think>{}"))


def test_an_ordinary_token_that_is_named_by_id_can_be_taken_back():
    matcher = matcher_of(Grammar('start: "aa" <[3]> "b"'), TABLE, [EOS])
    assert matcher.forced(np.zeros(0, np.int32)) == [10, 10, 3, 11]
    assert accepts(matcher, [10, 10, 3, 11], EOS)


def test_forced_text_is_drafted_in_the_tokenizers_own_tokens():
    drafted = matcher_of(JsonSchema(SCHEMA), TABLE, [EOS]).forced(np.zeros(0, np.int32))
    assert [PIECES[token] for token in drafted] == ['{"', "l", "ab", "e", "l", '": ', '"']


def test_forced_text_may_be_spelt_in_any_tokens():
    matcher = matcher_of(Choice(["abc"]), TABLE, [EOS])
    for pieces in (["ab", "c"], ["a", "b", "c"]):
        assert accepts(matcher, [*map(PIECES.index, pieces)], EOS)


def test_a_text_beyond_repair_cannot_end():
    matcher = matcher_of(Choice(["cat"]), TABLE, [EOS])
    assert allowed(matcher, [0]) == list(range(EOS))
    assert "after 0 tokens" in str(matcher.error([0]))
    assert matcher.error([*TABLE.info.tokenizer.encode("cat"), EOS]) is None


@pytest.mark.parametrize("make", [byte_fallback, byte_level])
def test_characters_may_span_tokens(make):
    tokenizer, text = built(make), "A 猫猫 b🙂"
    spellings, tokens = token_bytes(tokenizer), tokenizer.encode(text)
    assert b"".join(spellings[token] for token in tokens) == text.encode()
    eos = len(spellings) - 1
    matcher = matcher_of(Choice([text]), model_of(tokenizer, spare=8), [eos])
    assert accepts(matcher, tokens, eos)
    assert all(max(allowed(matcher, tokens[:i])) < eos for i in range(len(tokens)))


def test_special_tokens_spell_nothing():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(["<s>"])
    assert token_bytes(Tokenizer(backend)) == (b"a", b"")


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ("{", "not JSON"),
        ({"const": float("nan")}, "not JSON"),
        ([], "an object or true"),
        ({"properties": {"a": {"uniqueItems": True}}}, "uniqueItems"),
        ({"propertyNames": {"maxLength": 2}}, "propertyNames"),
        ({"not": {}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#/$defs/none"}, "does not exist"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Use anyOf"),
        ({"oneOf": [{"minLength": 1}, {"minItems": 1}]}, "Use anyOf"),
        ({"oneOf": [PET, PET | {"required": []}]}, "Use anyOf"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"required": ["a"], "additionalProperties": False}, "Unsatisfiable"),
        pytest.param('{"items": ' * 99 + "{}" + "}" * 99, "too large", id="deep"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        JsonSchema(schema)


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        (r"(a)\1", "backreferences"),
        ("\ud800", "surrogate"),
        pytest.param("a" * 2**21, "too large", id="long"),
    ],
)
def test_a_pattern_that_cannot_be_compiled_is_refused(pattern, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        Regex(pattern)
