"""Table models, which compile quickly, and a loader that finds them by name."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec.contracts import ModelInfo
from specdec.testing import TableModel

LETTERS = "abcdefghijkl"


class Letters:
    has_chat_template, fingerprint, longest_token = True, "letters", 1

    def encode(self, text):
        return [LETTERS.index(letter) for letter in text if letter in LETTERS]

    def encode_chat(self, messages):
        return self.encode("".join(message["content"] for message in messages))

    def decode(self, tokens):
        return "".join(LETTERS[token] for token in tokens)


@specdec.pytree
class Named(TableModel):
    info: ModelInfo = specdec.static(default=ModelInfo())


@pytest.fixture(scope="session")
def models():
    """A target, and two drafts that stray ever further from it."""
    rng = np.random.default_rng(0)
    table = rng.normal(0, 2, (5, len(LETTERS), len(LETTERS)))
    return {
        name: Named(
            jnp.asarray(table + rng.normal(0, error, table.shape), jnp.float32),
            ModelInfo(name, Letters()),
        )
        for name, error in (("big", 0), ("middle", 0.4), ("small", 0.9))
    }


@pytest.fixture(scope="session")
def loader(models):
    def load(name, quantize=None, **_):
        model = models[name]
        return (
            dataclasses.replace(model, table=jnp.round(model.table))
            if quantize == "int4"
            else model
        )

    return load
