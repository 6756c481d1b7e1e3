"""A tokenizer of 32 tokens, some of several bytes, and a processor of a user's own."""

import dataclasses

import jax.numpy as jnp
import tokenizers

import specdec
from specdec import ModelInfo, pytree
from specdec.testing import TableModel
from specdec.text.tokenizer import Tokenizer

EOS = 31
MERGES = [('"', ":"), ('":', " "), (",", " "), ("{", '"'), ("a", "b"), ("1", "0"), ('"', "}")]
PIECES = [*'{}[]":, -.abcdefnlrstu01', *map("".join, MERGES)]
SCHEMA = {
    "properties": {
        "label": {"enum": ["cat", "cart", "beer"]},
        "test": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["label", "test"],
}


def _tokenizer():
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(["<end>"])
    return Tokenizer(backend)


TOKENIZER = _tokenizer()


def with_text(model):
    info = dataclasses.replace(model.info, tokenizer=TOKENIZER, eos_ids=(EOS,))
    return dataclasses.replace(model, info=info)


@pytree
class Table(TableModel):
    info: ModelInfo = specdec.static(default=ModelInfo())


TABLE = with_text(Table.repetitive())


@pytree
class Hopping(specdec.Processor):
    """Allows one multiple of 4, which depends on the last token and on the answer's length."""

    hop: int = 1

    def init(self, prompt, vocab_size):
        return prompt[(prompt >= 0).sum() - 1], 0

    def apply(self, state, logits):
        last, count = state
        allowed = 4 * ((last // 4 + self.hop + count) % 8)
        return jnp.where(jnp.arange(len(logits)) == allowed, logits, -jnp.inf)

    def advance(self, state, token):
        return token, state[1] + 1

    def expected(self, prompt, length):
        text = list(prompt)
        for count in range(length):
            text.append(4 * ((text[-1] // 4 + self.hop + count) % 8))
        return text[len(prompt) :]
