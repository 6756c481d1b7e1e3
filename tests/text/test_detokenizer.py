"""Tokens to text, one at a time. Nothing here compiles."""

import random

import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers

from specdec import ModelInfo, SpecdecError
from specdec.text.detokenizer import BROKEN
from specdec.text.tokenizer import Tokenizer
from specdec.text.transcript import Transcript

TEXT = "A\n猫 b  é🙂🙂 猫猫 end"


def byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁Abend"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return backend


def byte_level():
    """Two of its tokens reach from one character into the next."""
    merges = [("«", "ç"), ("b", "ç")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


class Counting(Tokenizer):
    """Counts the tokens that it decodes."""

    decoded = 0

    def decode(self, tokens, **options):
        self.decoded += len(tokens)
        return super().decode(tokens, **options)


def built(make, kind=Tokenizer):
    backend = make()
    backend.add_special_tokens(["<|turn|>"])
    return kind(backend)


@pytest.fixture(params=[byte_fallback, byte_level])
def codec(request):
    return built(request.param)


def read(codec, tokens, prompt="A", **options):
    transcript = Transcript(codec, codec.encode(prompt), **options)
    for token in codec.encode(tokens) if isinstance(tokens, str) else tokens:
        if not transcript.stopped:
            transcript.add(token)
    return "".join(transcript.pieces) + transcript.rest(), len(transcript.pieces)


@pytest.mark.parametrize("prompt", ["A", "猫" * 9, "A🙂", "A<|turn|>", "A" + BROKEN])
def test_a_limit_inside_a_character_loses_only_that_character(codec, prompt):
    tokens = codec.encode(" " + TEXT)
    for limit in range(len(tokens) + 1):
        fitting = (n for n in range(len(TEXT) + 2) if len(codec.encode(f" {TEXT}"[:n])) <= limit)
        assert read(codec, tokens[:limit], prompt)[0].rstrip(BROKEN) == f" {TEXT}"[: max(fitting)]


def test_a_long_run_of_characters_that_no_token_ends(codec):
    assert read(codec, "b" + "猫" * 100)[0] == "b" + "猫" * 100


def test_invalid_bytes_spoil_nothing_before_them(codec):
    cat, letter, rng = codec.encode("猫"), codec.encode("e"), random.Random(0)
    assert read(codec, [*cat, cat[1], *letter, *cat])[0] == f"猫{BROKEN}e猫"
    assert read(codec, [cat[1]] * 100 + letter)[0] == BROKEN * 100 + "e"
    for _ in range(50):
        text, _ = read(codec, [*cat, *rng.choices(range(270), k=40), *codec.encode(" end")])
        assert text.startswith("猫") and text.endswith(" end")


@pytest.mark.parametrize(
    ("stops", "skip", "text", "tokens"),
    [
        (["<|turn|>en"], True, "Ab", 5),
        (["b<|turn|>"], True, "A", 3),
        (["<|turn|>"], False, "Ab", 3),
        (["be"], True, "A", 4),
        (["turn", "<|turn|>x"], True, "Abend", 6),
        (["be"], False, "Ab<|turn|>end", 6),
        (["nd", "bend"], True, "A", 6),
    ],
)
def test_stop_strings_and_special_tokens(codec, stops, skip, text, tokens):
    assert read(codec, "Ab<|turn|>end", stops=stops, skip_special_tokens=skip) == (text, tokens)


def test_a_stop_string_is_found_in_a_token_that_begins_a_character():
    assert read(built(byte_level), "Ab猫", stops=["Ab"]) == ("", 2)


@pytest.mark.parametrize("text", [TEXT, "<|turn|>", BROKEN, "猫"])
def test_the_work_for_a_token_does_not_grow(text):
    def work(repeats):
        codec = built(byte_level, Counting)
        read(codec, text * repeats, stops=["never"])
        return codec.decoded

    assert work(400) < 5 * work(100)


def test_another_librarys_tokenizer_is_refused_with_the_remedy():
    with pytest.raises(SpecdecError, match=r"Wrap a tokenizers\.Tokenizer"):
        ModelInfo(tokenizer=byte_level())
