"""The automata, on the host: what they allow is valid, and what they cannot enforce is refused."""

import itertools
import json
import re

import jsonschema
import numpy as np
import pytest
import tokenizers

from specdec import SpecdecError
from specdec.processors import Choice, JsonSchema, Regex, patterns
from specdec.processors.automaton import compile_automaton
from specdec.processors.byte_automaton import DEAD, START, byte_automaton
from specdec.processors.token_bytes import token_bytes
from specdec.text.tokenizer import Tokenizer
from tests.processors.tiny import EOS, PIECES, SCHEMA, TABLE
from tests.text.test_detokenizer import built, byte_fallback, byte_level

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
    "any_object": ({"type": "object"}, {"a": [1, {"b": "c"}], "": {}}),
}


def accepts(automaton, text):
    state = START
    for byte in text.encode():
        state = automaton.moves[state, byte]
    return automaton.is_final[state]


def random_texts(automaton, count):
    """Random walks that pick among the next states, so that rare bytes are as likely as letters."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        state, text = START, bytearray()
        while len(text) < 300:
            moves = automaton.moves[state]
            options = np.unique(moves[moves != DEAD])
            if automaton.is_final[state] and (not len(options) or rng.random() < 0.5):
                yield text.decode()
                break
            state = rng.choice(options)
            text.append(rng.choice(np.flatnonzero(moves == state)))


@pytest.mark.parametrize("name", SCHEMAS)
def test_all_that_a_schema_allows_is_valid(name):
    schema, example = SCHEMAS[name]
    automaton = byte_automaton(JsonSchema(schema).pattern)
    assert accepts(automaton, json.dumps(example, ensure_ascii=False))
    checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    texts = list(random_texts(automaton, 150))
    assert len(set(texts)) > 50
    for text in texts:
        checker.validate(json.loads(text))


def test_any_value_may_lie_below_many_described_levels():
    schema = {"type": "array"}
    for _ in range(3):
        schema = {"type": "array", "items": schema}
    assert re.fullmatch(JsonSchema(schema).pattern, '[[[[1, "a"], []]]]')


def test_a_count_may_be_written_with_a_point():
    assert (
        JsonSchema({"type": "string", "minLength": 1.0, "maxLength": 3.0}).pattern
        == JsonSchema({"type": "string", "minLength": 1, "maxLength": 3}).pattern
    )
    with pytest.raises(SpecdecError, match="maxLength must be a whole number"):
        JsonSchema({"type": "string", "maxLength": 2.5})


def test_ranges_of_integers_are_exact():
    ends = [0, 1, 9, 10, 19, 99, 100, 101, 255, 990]
    for low, high in [*itertools.combinations(ends, 2), (37, None)]:
        pattern = re.compile(patterns.naturals(low, high))
        found = [n for n in range(1100) if pattern.fullmatch(str(n))]
        assert found == list(range(low, (high or 1099) + 1))


@pytest.mark.parametrize("pattern", ["a|ab|abc", "^(ab)*c?$", r'\{"[ab]{1,2}":( 10)?'])
def test_token_sequences_are_allowed_exactly_if_their_text_matches(pattern):
    automaton = Regex(pattern).prepare(TABLE, [EOS])
    table = automaton.table.reshape(-1, automaton.width)[:, automaton.classes]
    useful = [token for token, piece in enumerate(PIECES) if set(piece) <= set(pattern)]
    for tokens in (x for size in range(4) for x in itertools.product(useful, repeat=size)):
        state = START
        for token in (*tokens, EOS):
            state = table[state, token]
        assert (state != DEAD) == bool(re.fullmatch(pattern, "".join(PIECES[t] for t in tokens)))


def test_forced_text_is_drafted_in_the_tokenizers_own_tokens():
    automaton, state, drafted = JsonSchema(SCHEMA).prepare(TABLE, [EOS]), START, []
    while (token := automaton.drafts[state]) >= 0:
        drafted.append(PIECES[token])
        state = automaton.table[state * automaton.width + automaton.classes[token]]
    assert drafted == ['{"', "l", "ab", "e", "l", '": ', '"']


@pytest.mark.parametrize("make", [byte_fallback, byte_level])
def test_characters_may_span_tokens(make):
    tokenizer, text = built(make), "A 猫猫 b🙂"
    spellings, tokens = token_bytes(tokenizer), tokenizer.encode(text)
    assert b"".join(spellings[token] for token in tokens) == text.encode()
    eos = len(spellings) - 1
    automaton = compile_automaton(Choice([text]).pattern, tokenizer, eos + 9, frozenset([eos]))
    state = START
    for token in (*tokens, eos):
        allowed = automaton.table[state * automaton.width + automaton.classes]
        assert (allowed[eos] != DEAD) == (token == eos)
        assert not allowed[eos + 1 :].any()
        state = allowed[token]
    assert state != DEAD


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
        ({"properties": {"a": {"uniqueItems": True}}}, "#/properties/a.*uniqueItems"),
        ({"items": {"$ref": "#"}}, "recursive"),
        ({"$ref": "other.json"}, "into this schema"),
        ({"$ref": "#/$defs/none"}, "points to nothing"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Use anyOf"),
        ({"oneOf": [{"type": "string", "required": True}, {"type": "string"}]}, "Use anyOf"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value"),
        ({"type": "string", "format": "ipv6"}, "is not one of"),
        ({"type": "string", "pattern": "(?=a)"}, "lookarounds"),
        ({"required": ["a"], "additionalProperties": False}, "not among the properties"),
        ({"properties": {f"p{i}": {} for i in range(500)}}, "too large"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        JsonSchema(schema)


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [
        (r"(a)\1", "not a supported regular expression"),
        ("\ud800", "surrogate"),
        pytest.param("[ab]*a[ab]{40}", "too large", marks=pytest.mark.slow),
    ],
)
def test_a_pattern_that_cannot_be_compiled_is_refused(pattern, complaint):
    with pytest.raises(SpecdecError, match=complaint):
        Regex(pattern).prepare(TABLE, [EOS])
