import dataclasses

import jax
import numpy as np
import pytest

import specdec
from specdec import SpecdecError, drafters, testing
from specdec.contracts import Drawing, Nodes, Noise
from specdec.early_exit import Calm, Confirm, Converged, EarlyExit, Exit, Ponder, View
from specdec.models import Transformer, random_transformer
from tests.early_exit import tiny
from tests.early_exit.tiny import DRAFT, EXITS, MODEL, SAMPLED, run, tokens
from tests.models.passes import commit, extend, full_pass

BOTH_CACHES = pytest.mark.parametrize("queue", [3, 0], ids=["queue", "fill"])
TEXT = np.random.default_rng(0).integers(0, 32, (2, 12))


def calm(threshold, queue=3):
    return EarlyExit(MODEL, Calm(threshold), EXITS, queue=queue)


def confirm(threshold):
    return EarlyExit(MODEL, Confirm(threshold), 2, draft=DRAFT, queue=3)


def step(model, cache, position):
    ones = np.ones(2, np.int32)
    nodes = Nodes.chain(TEXT[:, position, None], position * ones, ones)
    logits, cache = extend(model, cache, nodes)
    return logits[:, 0], commit(model, cache, ones)


@pytest.mark.parametrize("model", [calm(2), calm(2, 0), confirm(2)], ids=["queue", "fill", "draft"])
@pytest.mark.slow
def test_a_threshold_that_never_fires_is_plain_decoding(model):
    for sampling in (None, SAMPLED):
        results, plain = run(model, sampling=sampling), run(MODEL, sampling=sampling)
        assert tokens(results) == tokens(plain)
        np.testing.assert_allclose(results[0].logprobs, plain[0].logprobs, atol=1e-4)
        assert (tiny.exits(results) == 4).all() and not results[0].exact


def test_exiting_at_half_depth_runs_half_the_layers(monkeypatch):
    ran, original = [], Transformer.run_layers

    def counted(self, hidden, cache, nodes, layers, *kind):
        jax.debug.callback(lambda: ran.extend(layers))
        return original(self, hidden, cache, nodes, layers, *kind)

    monkeypatch.setattr(Transformer, "run_layers", counted)
    compiled = jax.jit(lambda model, cache, nodes: model.extend(cache, nodes))
    for threshold, expected in ((0, [0, 1]), (2, [0, 1, 2, 3])):
        model = EarlyExit(MODEL, Calm(threshold), 2)
        nodes = Nodes.chain(TEXT[:, :1], np.zeros(2, int), np.ones(2, int))
        jax.block_until_ready(compiled(model, model.init_cache(2, 8, 1), nodes))
        jax.effects_barrier()
        assert sorted(ran) == expected
        ran.clear()


@BOTH_CACHES
def test_a_row_does_not_depend_on_its_batch(queue):
    together = run(calm(0.3, queue), sampling=SAMPLED)
    assert set(tiny.exits(together).flat) == {1, 2, 4}
    assert tokens(together) != tokens(run(MODEL, sampling=SAMPLED))
    assert together[0].stats.drafter["mean_exit_layer"] == pytest.approx(
        tiny.exits(together)[0].mean()
    )
    for row, prompt in enumerate(tiny.PROMPTS):
        alone = run(calm(0.3, queue), prompt, sampling=SAMPLED, seed=row)
        assert alone.tokens == together[row].tokens


def test_the_queue_survives_blocks_trees_and_rollbacks():
    testing.check_model(calm(0.3), length=24)


def test_the_queued_cache_equals_a_full_pass_and_the_filled_one_does_not():
    full = full_pass(MODEL, TEXT)
    whole = extend(
        MODEL, MODEL.init_cache(2, 24, 12), Nodes.chain(TEXT, 0 * TEXT[:, 0], np.full(2, 12))
    )[1]
    errors = {}
    for queue in (3, 0):
        cache = calm(0, queue).init_cache(2, 24, 12)
        for position in range(11):
            logits, cache = step(calm(0, queue), cache, position)
        np.testing.assert_allclose(logits, full_pass(View.first(MODEL, 1), TEXT)[:, 10], atol=1e-4)
        logits, cache = step(calm(2, queue), cache, 11)
        # The queue's cache has more slots.
        layers = jax.tree.map(lambda x: x[:, :, : 24 + 12], cache.kv.layers)
        differences = jax.tree.map(lambda a, b: abs(a - b).max(), layers, whole.layers)
        errors[queue] = [max(kv.keys, kv.values) for kv in differences], abs(logits - full[:, 11])
    assert max(errors[3][0]) < 1e-4 and errors[3][1].max() < 1e-4
    # The first skipped layer reads the exit state in any case, so only later ones are off.
    assert max(errors[0][0][:2]) < 1e-4 < 0.1 < min(errors[0][0][2:])


def test_confirming_everything_gives_the_drafts_text():
    for sampling in (None, SAMPLED):
        assert tokens(run(confirm(0), sampling=sampling)) == tokens(run(DRAFT, sampling=sampling))
    assert set(tiny.exits(run(confirm(0.05))).flat) == {2, 4}


def test_an_exiting_target_checks_a_block_without_changing_its_text():
    results = run(calm(0.3, 0), drafter=drafters.DraftModel(DRAFT, 3), sampling=SAMPLED)
    alone = run(calm(0.3, 0), sampling=SAMPLED)
    assert tokens(results) == tokens(alone) and sum(r.stats.accepted for r in results) > 5
    assert (tiny.exits(results) == tiny.exits(alone)).all()


def test_ponder_halts_as_often_as_its_heads_say():
    model = EarlyExit(MODEL, Ponder(), heads=tiny.heads("halting", bias=np.log(1 / 3)))
    nodes = Nodes.chain(np.zeros((8, 64), int), np.zeros(8, int), np.full(8, 64))
    drawing = Drawing(None, None, Noise.from_seeds(np.arange(8)))
    cache = extend(model, model.init_cache(8, 0, 64), dataclasses.replace(nodes, drawing=drawing))[
        1
    ]
    exits = np.asarray(cache.exits)
    assert len(np.unique(exits, axis=0)) == 8
    for layer, expected in ((1, 1 / 4), (2, 3 / 16), (4, 9 / 16)):
        share = (exits == layer).mean()
        assert abs(share - expected) < 4 * (expected * (1 - expected) / 512) ** 0.5


def test_each_measure_fires_at_its_own_value():
    def logits(*probabilities):
        return np.log(np.float32([[probabilities]]))

    zero, state = np.zeros((1, 1), int), np.float32([[[1, 0] * 16]])
    at = Exit(
        *(
            MODEL,
            tiny.heads("classifier", "probe", bias=np.log(3)),
            1,
            state,
            state + 1,
            zero,
            zero,
        ),
        *(None, logits(0.1, 0.6, 0.3), logits(0.3, 0.6, 0.1), zero + 2, np.float32([[0.2]])),
    )
    expected = [(Calm, "margin", 0.3), (Calm, "top", 0.6), (Calm, "cosine", 0.8**0.5)]
    expected += [(Calm, "classifier", 0.75), (Converged, 0.8)]
    expected += [(Confirm, "lens", 0.3), (Confirm, "probe", 0.75), (Confirm, "draft", 0.2)]
    cases = [
        (kind(value + change, *measure), at, change < 0)
        for kind, *measure, value in expected
        for change in (-0.01, 0.01)
    ]
    decaying = Calm(0.65, "top", decay=4, horizon=10)
    cases += [(decaying, dataclasses.replace(at, step=zero + t), t > 3) for t in (3, 4)]
    cases += [(Converged(0), dataclasses.replace(at, earlier_logits=None), False)]
    found = jax.jit(lambda cases: [policy.leaves(at) for policy, at, _ in cases])(cases)
    assert [case[0] for case, leaves in zip(cases, found, strict=True) if leaves != case[2]] == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EarlyExit(MODEL, Calm(), 4), "from 0 to 3"),
        (lambda: EarlyExit(MODEL, Calm(), []), "no exit layer"),
        (lambda: EarlyExit(MODEL, Calm), "not the class Calm"),
        (lambda: EarlyExit(MODEL, Confirm()), "needs a draft"),
        (lambda: EarlyExit(MODEL, Calm(), draft=DRAFT), "reads no draft"),
        (lambda: EarlyExit(MODEL, Ponder(), heads=tiny.heads("lens")), "objective='ponder'"),
        (lambda: EarlyExit(MODEL, Calm(), 3, heads=tiny.heads("lens")), r"layers \[1, 2\]"),
        (lambda: EarlyExit(specdec.testing.TableModel.repetitive(), Calm()), "cannot be skipped"),
        (
            lambda: EarlyExit(random_transformer(tiny.CONFIG, 1), Calm(), heads=tiny.heads("lens")),
            "trained for random-0",
        ),
        (lambda: Calm(measure="entropy"), "one of margin"),
        (lambda: Calm(float("nan")), "threshold must be"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(SpecdecError, match=message):
        make()
