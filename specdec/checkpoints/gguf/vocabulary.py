"""Builds the tokenizer that a GGUF file describes, so that it gives llama.cpp's ids.

There are three exceptions. A text that begins with a BOS does not get a second one. A user's text
never becomes a special token. And with the patterns of Tekken and GPT-4o, a combining mark stays
with its letter, as those patterns say.
"""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import decoders, normalizers, pre_tokenizers

from specdec.checkpoints.families.fields import Fields
from specdec.errors import SpecdecError
from specdec.text.tokenizer import Tokenizer

_SPACE = "▁"
_PADDING = re.compile(r"\[PAD\d+\]")  # What the converter calls the ids that have no token.
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Files name one EOS, where the model's own generation_config.json lists these too.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|eom_id|>")

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: int) -> str:
    return (
        rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _cased_words(digits: int, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# A file only names the patterns that cut text into words.
_PATTERNS = {
    name: patterns
    for names, patterns in {
        "gpt-2 phi-2 olmo": (_GPT2,),
        "smollm starcoder refact": (r"\p{N}", _GPT2),
        "llama-bpe llama3 llama-v3 dbrx smaug-bpe": (_words(3),),
        "qwen2 deepseek-r1-qwen": (_words(1),),
        "tekken pixtral": (_cased_words(1, ""),),
        "gpt-4o": (_cased_words(3, f"{_SUFFIX}?"),),
    }.items()
    for name in names.split()
}
# These take a word that is a token whole, whatever the merges say, and begin a text with a BOS.
_TAKE_WHOLE_WORDS = ("llama-bpe", "llama3", "llama-v3", "tekken", "pixtral")


def read_tokenizer(metadata: Mapping[str, Any]) -> tuple[Tokenizer | None, list[int]]:
    """The tokenizer, if the file has one, and the ids that the file says end an answer."""
    prefix = "tokenizer.ggml."
    fields = Fields({k.removeprefix(prefix): value for k, value in metadata.items()}, prefix)
    ends = [_id(fields, name) for name in ("eos", "eot", "eom")]
    kinds = {"gpt2": _byte_pairs, "llama": _sentence_pieces, "none": None, "no_vocab": None}
    if (build := fields.choice("model", kinds, "none")) is None:
        return None, [end for end in ends if end is not None]
    tokens = _list(fields, "tokens", str)
    types = _list(fields, "token_type", int, [TokenType.NORMAL] * len(tokens))
    vocabulary = {token: i for i, token in enumerate(tokens)}
    for token, kind in zip(tokens, types, strict=True):
        if kind != TokenType.NORMAL and _PADDING.fullmatch(token):
            vocabulary.pop(token, None)
    ids = {f"{short}_token": _id(fields, name) for short, name in _NAMED.items()}
    named = {name: tokens[i] for name, i in ids.items() if i is not None and i < len(tokens)}
    backend, adds_bos = build(fields, vocabulary)

    # Phi-3's markers swallow the space after them. llama.cpp goes by the model's name too.
    strips = re.search("phi-?3", str(metadata.get("general.name")), re.IGNORECASE)
    added = []
    for token, kind in zip(tokens, types, strict=True):
        is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN)
        if (is_special or kind == TokenType.USER_DEFINED) and token and token in vocabulary:
            rstrip = bool(strips) and token not in ("<unk>", "<s>", "<|endoftext|>")
            options = {"special": is_special, "normalized": False, "rstrip": rstrip}
            added.append(tokenizers.AddedToken(token, **options))
    backend.add_tokens(added)
    wanted = {"bos": adds_bos, "eos": False}
    edges = [x for x, usual in wanted.items() if fields.flag(f"add_{x}_token", usual)]
    if marks := {x: ids[f"{x}_token"] for x in edges if f"{x}_token" in named}:
        pieces = [piece for piece in ("bos", "$A", "eos") if piece in marks or piece == "$A"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=pieces, special_tokens=list(marks.items())
        )
    ends += [vocabulary[each.content] for each in added if each.content in _ENDS]
    return Tokenizer(backend, _templates(metadata), named), [x for x in ends if x is not None]


def _byte_pairs(fields: Fields, vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """The tokenizer, and whether it adds a BOS unless the file says otherwise."""
    patterns = fields.choice("pre", _PATTERNS)
    takes_words = fields.get("pre") in _TAKE_WHOLE_WORDS
    merges = [merge.partition(" ")[::2] for merge in _list(fields, "merges", str)]
    try:
        model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=takes_words)
    except Exception as error:  # The library raises nothing more specific.
        raise SpecdecError(f"Its merges do not fit its tokens ({error!s:.200}).") from error
    backend = tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, takes_words


def _sentence_pieces(
    fields: Fields, vocabulary: dict[str, int]
) -> tuple[tokenizers.Tokenizer, bool]:
    """SentencePiece joins the neighbours that make the best-scored piece, so any cut is a merge."""
    scores = _list(fields, "scores", float, [0.0] * len(fields.get("tokens")))
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    unknown = "<unk>" if "<unk>" in vocabulary else None
    model = tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True)
    backend, leads = tokenizers.Tokenizer(model), fields.flag("add_space_prefix", True)
    steps = [normalizers.Prepend(_SPACE)] * leads + [normalizers.Replace(" ", _SPACE)]
    backend.normalizer = normalizers.Sequence(steps)
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1, 0)] * leads)
    return backend, True


def _id(fields: Fields, name: str) -> int | None:
    key = f"{name}_token_id"
    return None if fields.get(key) in (None, -1) else fields.size(key, low=0, high=2**32)


def _list(fields: Fields, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
    """With a `default`, the list must be as long as that."""
    values = fields.get(name, default)
    is_list = isinstance(values, list) and (default is None or len(values) == len(default))
    if not (is_list and all(isinstance(value, kind) for value in values[:1])):
        count = "" if default is None else f"{len(default):,} "
        raise fields.unsupported(name, f"a list of {count}{kind.__name__} values")
    return values


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    found = (re.fullmatch(r"tokenizer\.chat_template(?:\.(.+))?", key) for key in metadata)
    return {key[1] or "default": str(metadata[key[0]]) for key in found if key}
