"""Drafting across tokenizers."""

import dataclasses

import numpy as np
import pytest
import tokenizers

import specdec
from specdec import SpecdecError, drafters, pytree, static
from specdec.contracts import ModelInfo
from specdec.methods.setups import Setup
from specdec.testing import TableModel
from specdec.text.tokenizer import Tokenizer

# The same words in the manner of SentencePiece and of GPT-2, in other orders.
TARGET = ["</s>", "a", "▁one", "▁two", "▁three", "▁thirty", "7", "<tool>"]
DRAFT = ["Ġthree", "Ġtwo", "y", "ty", "Ġone", "<|end|>", "a", "Ġfour", "Ġfive"]


@pytree
class Named(TableModel):
    info: ModelInfo = static()


def counting(name, pieces, decoder, eos):
    """A model that mostly says "one two three", again and again."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    backend.decoder = decoder
    backend.add_special_tokens([piece for piece in pieces if piece.startswith("<")])
    words = [[piece[1:] for piece in pieces].index(word) for word in ("one", "two", "three")]
    table = np.zeros((1, len(pieces), len(pieces)), np.float32)
    table[0, words, np.roll(words, -1)] = 4
    return Named(table, ModelInfo(name, Tokenizer(backend), (pieces.index(eos),)))


target = counting("big", TARGET, tokenizers.decoders.Metaspace(), "</s>")
draft = counting("small", DRAFT, tokenizers.decoders.ByteLevel(), "<|end|>")


def test_tokens_are_matched_by_what_they_spell():
    translated = drafters.translate(draft, target)
    read = ["<|end|>", "a", "Ġone", "Ġtwo", "Ġthree", "ty", "<|end|>", "<|end|>"]
    assert [DRAFT[i] for i in translated.ids] == read
    assert translated.shared.tolist() == [True] * 5 + [False] * 3


def test_the_output_is_plains_even_where_the_draft_lacks_its_tokens():
    drafter = Setup("big", draft="small", method="draft", translate=True).options(target, [draft])
    options = dict(sampling=specdec.Sampling(1), seed=0, max_new_tokens=200, eos_ids=())
    fast = specdec.generate(target, [2], drafter=drafter["drafter"], **options)
    assert fast.tokens == specdec.generate(target, [2], **options).tokens
    assert fast.exact and {5, 6, 7} <= set(fast.tokens)
    guessed = np.array(fast.tokens)[fast.stats.from_drafter]
    assert len(guessed) > 70 and guessed.max() < 5


def test_a_foreign_draft_is_refused_with_the_remedy():
    with pytest.raises(
        SpecdecError, match=r"different tokenizer.*drafters\.translate.*--translate"
    ):
        specdec.generate(target, [2], drafter=drafters.DraftModel(draft))


def test_what_cannot_be_translated_is_refused():
    with pytest.raises(SpecdecError, match="model has no tokenizer"):
        drafters.translate(TableModel.repetitive(), target)
    digits = Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE({"0": 0, "1": 1}, [])))
    with pytest.raises(SpecdecError, match="digits shares no token with big"):
        drafters.translate(dataclasses.replace(draft, info=ModelInfo("digits", digits)), target)
    with pytest.raises(SpecdecError, match="translate needs --draft"):
        Setup("big", translate=True)
