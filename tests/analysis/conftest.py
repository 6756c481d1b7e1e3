"""Table models, which compile quickly, and a loader that finds them by name."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

import specdec
from specdec.contracts import ModelInfo
from specdec.testing import TableModel
from specdec.text.tokenizer import Tokenizer

LETTERS = "abcdefghijkl"


def letters():
    """A token for each letter. Other characters are dropped."""
    vocabulary = {letter: i for i, letter in enumerate(LETTERS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return Tokenizer(backend, {"default": "{% for m in messages %}{{ m.content }}{% endfor %}"})


@specdec.pytree
class Named(TableModel):
    info: ModelInfo = specdec.static(default=ModelInfo())


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    """Drawing takes seconds, so only a test that asks for `drawn` gets figures."""
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr("specdec.analysis.bench.plots.draw", lambda _: {})


@pytest.fixture
def made_up_passes(monkeypatch):
    """Spares a compilation for each width, where no test looks at those timings."""
    monkeypatch.setattr(
        "specdec.drafters.adaptive.pass_times.pass_seconds",
        lambda plans, *_: [{width: 1e-4 * (9 + width) for width in widths} for _, widths in plans],
    )


@pytest.fixture
def drawn():
    pass


@pytest.fixture(scope="session")
def models():
    """A target, and two drafts that stray ever further from it."""
    rng = np.random.default_rng(0)
    table = rng.normal(0, 2, (5, len(LETTERS), len(LETTERS)))
    return {
        name: Named(
            jnp.asarray(table + rng.normal(0, error, table.shape), jnp.float32),
            ModelInfo(name, letters()),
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
