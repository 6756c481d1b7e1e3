import copy
import dataclasses
import io

import jax
import numpy as np
import pytest

from specdec.analysis import exits, probe_plots
from specdec.analysis.probes import Probe
from specdec.early_exit import View
from specdec.training import Example
from tests.early_exit.tiny import MODEL
from tests.models.passes import full_pass
from tests.training.tiny import log_softmax

TEXT = np.random.default_rng(0).integers(0, 32, (2, 12))
EXAMPLES = [Example(row[:2], row[2:]) for row in TEXT.tolist()]


@pytest.fixture(scope="module")
def probe():
    return Probe(MODEL, EXAMPLES)


def test_the_figures_are_those_of_views(probe):
    whole, skip = log_softmax(full_pass(MODEL, TEXT))[:, 1:-1], ["0.mlp", "1.attention", 2]
    pairs = [(probe.lens()[1], View.first(MODEL, 1)), (probe.without(skip), View(MODEL, skip))]
    for found, view in pairs:
        own = log_softmax(full_pass(view, TEXT))[:, 1:-1]
        expected = (
            (own.argmax(-1) == whole.argmax(-1)).mean(),
            (np.exp(whole) * (whole - own)).sum(-1).mean(),
            np.exp(-np.take_along_axis(own, TEXT[:, 2:, None], -1).mean()),
        )
        assert dataclasses.astuple(found) == pytest.approx(expected, rel=1e-3)
    assert probe.picture(1).guesses[-1] == [f"<{token}>" for token in whole[1].argmax(-1)]
    assert exits.fidelity(MODEL, EXAMPLES).perplexity == pytest.approx(
        probe.lens()[4].perplexity, rel=1e-3
    )


def test_the_search_finds_the_parts_that_do_nothing():
    layers = list(MODEL.params["layers"])
    for layer, name in ((0, "down"), (2, "out")):
        layers[layer] = layers[layer] | {name: jax.tree.map(np.zeros_like, layers[layer][name])}
    muted = dataclasses.replace(MODEL, params=MODEL.params | {"layers": tuple(layers)})
    probe = Probe(muted, EXAMPLES)
    found = probe.search(3, probe.damage(sublayers=True))
    assert list(found)[1] == ("0.mlp", "2.attention")
    assert [each.kl < 1e-6 for each in found.values()] == [True, True, False]


def test_similarity_ignores_width_and_rotation_but_not_content(probe):
    turned, rotation = copy.copy(probe), np.linalg.qr(np.random.default_rng(0).random((48, 32)))[0]
    orders = [np.arange(20)] * 4 + [np.random.default_rng(0).permutation(20)]
    turned.states = lambda layer: probe.states(layer)[orders[layer]] @ rotation.T
    found = probe.similarity(turned)
    np.testing.assert_allclose(found.diagonal()[:4], 1, atol=1e-4)
    assert abs(found[4, 4]) < 0.2 < found[0, 1] < 0.99


def test_plots_take_any_text(probe):
    picture = dataclasses.replace(probe.picture(), answer=["$\\frac", "\n", "字"] * 3 + ["$a$"])
    figures = [
        probe_plots.picture(picture, 3),
        probe_plots.lenses({"$\\frac$": probe.lens(), "_b": probe.lens()}),
    ]
    for figure in figures:
        figure.savefig(io.BytesIO(), dpi=20)
    assert [text.get_text() for text in figures[1].axes[0].get_legend().texts] == ["$\\frac$", "_b"]


def test_ranking_figures():
    scores, truth = np.array([0.9, 0.8, 0.8, 0.1]), np.array([True, True, False, False])
    assert exits.auroc(scores, truth) == 0.875
    assert [exits.coverage(scores, truth, precision) for precision in (1, 0.6)] == [0.25, 0.75]
    noise, signal = np.random.default_rng(0).random((2, 400))
    truth, groups = signal > 0.5, np.arange(400) // 10
    together = exits.combined([noise, signal], truth, [noise, signal])
    gain, low, high = exits.auroc_gain(together, noise, truth, groups)
    assert 0.4 < low < gain < high < 0.6
