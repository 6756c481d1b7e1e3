"""The mixture as a sublayer, and what a pass over it reads and costs."""

import dataclasses

import jax
import numpy as np
import pytest

from specdec import SpecdecError, drafters
from specdec.drafters.adaptive import costs
from specdec.early_exit import View
from specdec.models import TransformerConfig, random_transformer
from specdec.models.feed_forward import Experts, Mlp
from specdec.models.traffic import bytes_read
from tests.models.passes import need_kernels

DENSE = TransformerConfig(vocab_size=32, layers=1)


def with_mixture(mixture, **options):
    layer = dataclasses.replace(DENSE.layer(0), feed_forward=mixture)
    return random_transformer(dataclasses.replace(DENSE, stack=(layer,)), **options)


def test_a_shared_expert_is_added_through_its_gate():
    routed = Experts(Mlp(24), 4, 2, renormalize=True)
    mixture = dataclasses.replace(routed, shared=Mlp(40))
    model = with_mixture(mixture, native=False)
    weights = model.weights(model.params["layers"][0])
    x = np.random.default_rng(0).standard_normal((1, 3, DENSE.width), np.float32)
    run = jax.jit(lambda weights, x: [f(weights, x, 0 * x) for f in (mixture, routed, Mlp(40))])
    both, experts, shared = map(np.asarray, run(weights, x))
    arrays = jax.tree.map(np.asarray, weights.arrays)
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True)) * arrays["mlp_norm"]["weight"]
    gate = 1 / (1 + np.exp(-normed @ arrays["shared_gate"]["weight"]))
    np.testing.assert_allclose(both, experts + gate * shared, atol=1e-5)


def test_quantizing_leaves_the_router_as_it_is():
    model = with_mixture(Experts(Mlp(64), 4, 2), quantize="int4", native=False, abstract=True)
    layer = model.params["layers"][0]
    assert layer["experts_up"]["weight"].format == "int4"
    assert layer["router"]["weight"].dtype == np.float32


def test_a_token_cannot_choose_more_experts_than_there_are():
    with pytest.raises(SpecdecError, match="experts per token must be from 1 to 4"):
        Experts(Mlp(64), 4, 5)


def test_more_tokens_read_more_experts():
    model = with_mixture(Experts(Mlp(64), 8, 2), native=False)
    expert = 4 * 3 * 64 * DENSE.width
    one, two, many = bytes_read(model, [1, 2, 1000])
    assert [two - one, many - one] == pytest.approx([1.5 * expert, 6 * expert])
    assert bytes_read(View.first(model, 1), 2) == two
    assert len(set(bytes_read(random_transformer(DENSE, native=False), [1, 2, 1000]))) == 1


@pytest.mark.parametrize("novelty", [1, 0.55])
def test_the_fitted_costs_follow_the_experts_that_a_pass_reads(monkeypatch, novelty):
    need_kernels()
    model = with_mixture(Experts(Mlp(128), 8, 2))
    seconds = 1e-9 * bytes_read(model, 1 + novelty * np.arange(16))
    readings = {width: seconds[width - 1] for width in (1, 2, 4, 6, 8)}
    monkeypatch.setattr(costs, "pass_seconds", lambda *_, **__: [readings])
    measured = drafters.Costs.measure(model)
    # A dense model's curve is flat at first and then steep. This one is the other way round.
    np.testing.assert_allclose(measured.widths[:8], seconds[:8] / seconds[0], rtol=0.05)
    assert measured.widths[15] == pytest.approx(seconds[15] / seconds[0], rel=0.2)
