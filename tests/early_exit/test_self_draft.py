import dataclasses

import jax
import numpy as np
import pytest

from specdec import SpecdecError, drafters, verifiers
from specdec.early_exit import Calm, EarlyExit, SelfDraft, View
from specdec.models import Transformer, random_transformer
from tests.early_exit.tiny import CONFIG, DRAFT, EXITS, MODEL, SAMPLED, run, tokens
from tests.models.passes import full_pass

TEXT = np.random.default_rng(0).integers(0, 32, (2, 12))


def acceptance(results):
    return sum(r.stats.accepted for r in results) / sum(r.stats.drafted for r in results)


def test_a_view_equals_a_model_whose_skipped_parts_add_nothing():
    layers = list(MODEL.params["layers"])
    for layer, name in ((0, "down"), (1, "out"), (2, "out"), (2, "down")):
        layers[layer] = layers[layer] | {name: jax.tree.map(np.zeros_like, layers[layer][name])}
    muted = dataclasses.replace(MODEL, params=MODEL.params | {"layers": tuple(layers)})
    view = View(MODEL, ["2.mlp", "0.mlp", "1.attention", "2.attention"])
    assert view.skip == ("0.mlp", "1.attention", 2) and not view.exact
    np.testing.assert_allclose(full_pass(view, TEXT), full_pass(muted, TEXT), atol=1e-4)
    assert View.every_other(MODEL).skip == (1, 3) and View.first(MODEL, 4).exact


def test_the_quantized_copy_drafts_exactly():
    drafter = SelfDraft(random_transformer(CONFIG, quantize="int4"), 3)
    results = run(MODEL, drafter=drafter, sampling=SAMPLED)
    assert tokens(results) == tokens(run(MODEL, sampling=SAMPLED)) and 0.3 < acceptance(results) < 1


@pytest.mark.parametrize(
    "kind", [SelfDraft, pytest.param(drafters.DraftModel, marks=pytest.mark.slow)]
)
def test_an_exiting_draft_is_exact_and_stays_in_step(kind):
    for threshold, low, high in ((0.3, 0.1, 0.9), (2, 1, 1)):
        drafter = kind(EarlyExit(MODEL, Calm(threshold), EXITS, queue=3), 5)
        results = run(MODEL, drafter=drafter, sampling=SAMPLED, max_new_tokens=64)
        assert tokens(results) == tokens(run(MODEL, sampling=SAMPLED, max_new_tokens=64))
        assert results[0].exact and low <= acceptance(results) <= high


def test_verification_runs_only_the_layers_that_the_draft_left(monkeypatch):
    passes, original = [], Transformer.run_layers

    def noted(self, hidden, cache, nodes, layers, *kind):
        if hidden.shape[1] == 5 and not nodes.is_prompt:
            passes.append(list(layers))
        return original(self, hidden, cache, nodes, layers, *kind)

    monkeypatch.setattr(Transformer, "run_layers", noted)
    # A rule that often ends a draft early, or at once for want of room.
    drafter = SelfDraft(View(MODEL, [2, "3.attention"]), 4, rule=drafters.lengths.Confidence())
    results = run(MODEL, drafter=drafter, verifier=verifiers.Rejection())
    assert passes == [[2, 3]]
    assert tokens(results) == tokens(run(MODEL)) and acceptance(results) > 0.1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: View(MODEL, [4]), "from 0 to 3"),
        (lambda: View(MODEL, ["1.ffn"]), "0.attention or 0.mlp"),
        (lambda: View(MODEL, "12"), "must be a list"),
        (lambda: View(MODEL, range(4)), "no attention left"),
        (lambda: View.first(MODEL, 5), "from 1 to 4"),
        (lambda: run(MODEL, drafter=SelfDraft(DRAFT)), "another model"),
        (lambda: run(MODEL, drafter=SelfDraft(random_transformer(CONFIG, 1))), "another model"),
        (lambda: run(View(MODEL, [1]), drafter=SelfDraft(MODEL)), "another form"),
        (lambda: SelfDraft(MODEL, drafter=drafters.Lookup()), "drafter of its own"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(SpecdecError, match=message):
        make()
