import collections
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specdec.contracts import ROOT, ModelInfo, Nodes
from specdec.errors import SpecdecError
from specdec.models import Rope, TransformerConfig, random_transformer
from tests.models.passes import TOKENS, commit, extend, full_pass, need_kernels, text_nodes

LLAMA = TransformerConfig(
    vocab_size=101, width=36, heads=6, kv_heads=2, head_dim=10, mlp_width=53, max_context=40
)
CONFIGS = {
    "llama": LLAMA,
    "gpt": dataclasses.replace(
        LLAMA,
        rope=None,
        embedding_scale=1.7,
        layer_norm=True,
        gated=False,
        activation="gelu",
        parallel=True,
        tied_head=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    ),
    "gemma": dataclasses.replace(
        LLAMA,
        windows=(8, None),
        window_rope=Rope(50.0, fraction=0.4, amplitude=1.1),
        embedding_scale=6.1,
        head_norms=True,
        output_norms=True,
        attention_cap=2.0,
        logit_cap=5.0,
        activation="gelu_tanh",
    ),
}
SLOTS = 10


@functools.cache
def build(name, native, **settings):
    if native:
        need_kernels()
    return random_transformer(CONFIGS[name], native=native, **settings)


@pytest.fixture(params=[(name, native) for name in CONFIGS for native in (True, False)], ids=str)
def model(request):
    return build(*request.param)


def assert_same(model, actual, expected):
    """Bit for bit with the native kernels."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0 if model.native else 1e-4)


def ancestry(parents, slot):
    return [] if slot == ROOT else [*ancestry(parents, parents[slot]), slot]


def alone(model, texts):
    """The logits after each of two texts, from a pass with no earlier cache."""
    padded = np.array([np.pad(np.array(text, int), (0, 40 - len(text))) for text in texts])
    return np.asarray(full_pass(model, padded))[[0, 1], [len(text) - 1 for text in texts]]


def poison(cache):
    """Fills all but the committed entries with huge values. A ring keeps only the latest ones."""

    def spoil(entries):
        size, length = entries.shape[2], np.asarray(cache.length)[:, None]
        dead = (length - 1 - np.arange(size)) % size >= np.minimum(length, size - SLOTS)
        return np.where(dead[:, None, :, None], 1e30, entries)

    return dataclasses.replace(cache, layers=jax.tree.map(spoil, cache.layers))


def test_trees_of_uneven_rows_score_as_their_paths_do(model):
    """Each round grows a random tree in two passes, keeps one path, and spoils the rest."""
    rng = np.random.default_rng(1)
    cache, texts = model.init_cache(2, 40, SLOTS), [[], []]
    while max(map(len, texts)) <= 40 - SLOTS:
        # The last five entries are for dead tokens that overhang the slots.
        tokens = rng.integers(0, 101, (2, SLOTS + 5))
        parents = np.maximum(np.arange(SLOTS) - rng.choice([1, 1, 2, 4], (2, SLOTS)), ROOT)
        paths = [[ancestry(row, slot) for slot in range(SLOTS)] for row in parents]
        start = np.zeros(2, int)
        for count in (rng.integers(1, 6, 2), rng.integers(0, 6, 2)):
            slots = start[:, None] + np.arange(5)
            new = np.where(np.arange(5) < count[:, None], np.take_along_axis(tokens, slots, 1), -1)
            ends = [[len(texts[b]) + len(paths[b][s]) - 1 for s in slots[b]] for b in (0, 1)]
            logits, cache = extend(model, cache, Nodes(new, np.array(ends), parents, start, count))
            for i in range(count.max()):
                branches = [[*texts[b], *tokens[b, paths[b][slots[b, i]]]] for b in (0, 1)]
                live = i < count
                assert_same(model, np.asarray(logits)[live, i], alone(model, branches)[live])
            start = start + count
        kept = [paths[b][rng.integers(start[b])] for b in (0, 1)]
        path = np.array([np.pad(row, (0, SLOTS - len(row)), constant_values=-1) for row in kept])
        cache = poison(commit(model, cache, np.array([len(row) for row in kept]), path))
        texts = [[*texts[b], *tokens[b, kept[b]]] for b in (0, 1)]
    assert cache.length.tolist() == [len(text) for text in texts]
    assert min(map(len, texts)) > 16  # Well past the window.


def test_a_sliding_layer_keeps_only_its_window_and_the_slots():
    layers = build("gemma", False).init_cache(2, 40, SLOTS).layers
    assert [kv.keys.shape[2] for kv in layers] == [8 + SLOTS, 40 + SLOTS]


@pytest.mark.parametrize("name", CONFIGS)
def test_native_steps_of_one_row_equal_a_batched_block(name):
    model = build(name, True)
    block = np.asarray(full_pass(model, TOKENS))
    cache, one = model.init_cache(1, 40, 1), np.ones(1, int)
    for i in range(40):
        logits, cache = extend(model, cache, Nodes.chain(TOKENS[1:, i : i + 1], cache.length, one))
        np.testing.assert_array_equal(np.asarray(logits)[0, 0], block[1, i])
        cache = commit(model, cache, one)


def test_padding_and_positions_past_the_end_stay_finite_and_leave_no_trace(model):
    cache = poison(model.init_cache(2, 40, SLOTS))
    tokens, positions = np.array([[3, 4, 5, 10**6, -1]] * 2), np.array([[39, 40, 10**6, 0, 0]] * 2)
    parents = np.tile(np.arange(SLOTS) - 1, (2, 1))
    nodes = Nodes(tokens, positions, parents, np.zeros(2, int), np.array([3, 0]))
    logits, after = extend(model, cache, nodes)
    assert np.isfinite(logits[0, :3]).all()
    for old, new in zip(jax.tree.leaves(cache.layers), jax.tree.leaves(after.layers), strict=True):
        assert (np.abs(new)[0, :, :3] < 1e3).all()
        np.testing.assert_array_equal(np.asarray(new)[0, :, 3:], old[0, :, 3:])
        np.testing.assert_array_equal(np.asarray(new)[1], old[1])


def test_layers_can_run_in_stages_and_taps_are_their_states():
    model, nodes = build("llama", False), text_nodes(jnp.asarray(TOKENS))

    @jax.jit
    def both_ways(model):
        empty = model.init_cache(2, 0, 40)
        early, half = model.run_layers(model.embed(nodes), empty, nodes, range(1))
        late, cache = model.run_layers(early[-1], half, nodes, range(1, 2))
        scores, whole = model.extend(empty, nodes, taps=(2, 0, 1))
        staged = model.logits(late[-1]), (late[1], *early), cache
        return staged, (scores.logits, scores.taps, whole), half

    staged, whole, half = both_ways(model)
    jax.tree.map(functools.partial(assert_same, model), staged, whole)
    assert half.layers[0].keys.any() and not half.layers[1].keys.any()
    with pytest.raises(SpecdecError, match="tap must be from 0 to 2"):
        model.extend(model.init_cache(2, 0, 40), nodes, taps=(3,))


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jit":
            yield from primitives(equation.params["jaxpr"])
        else:
            yield equation.primitive.name


def test_a_native_llama_layer_is_five_kernels_and_is_lowered_once():
    need_kernels()

    def trace(layers):
        model = random_transformer(dataclasses.replace(LLAMA, layers=layers), native=True)
        return full_pass.trace(model, TOKENS)

    one, two = trace(1), trace(2)
    added = collections.Counter(primitives(two.jaxpr)) - collections.Counter(primitives(one.jaxpr))
    # The broadcasts make the empty cache.
    assert added.keys() <= {"ffi_call", "reshape", "broadcast_in_dim"}
    assert added["ffi_call"] == 5
    assert one.lower().as_text().count("custom_call") == two.lower().as_text().count("custom_call")


def test_new_weights_and_info_compile_nothing():
    traces = []
    run = jax.jit(lambda model: traces.append(model.config))
    run(build("llama", False))
    other = random_transformer(dataclasses.replace(LLAMA), seed=5, native=False)
    run(dataclasses.replace(other, info=ModelInfo("other", eos_ids=(3,))))
    assert len(traces) == 1


def test_xla_weights_have_gradients():
    loss = jax.jit(jax.grad(lambda model: jnp.square(full_pass(model, TOKENS[:1, :4])).mean()))
    for gradient in map(np.asarray, jax.tree.leaves(loss(build("llama", False)))):
        assert np.isfinite(gradient).all() and gradient.any()


def test_a_bfloat16_model_has_a_bfloat16_cache_and_float32_logits():
    model = build("gemma", False, dtype="bfloat16")
    logits = full_pass(model, TOKENS)
    assert model.init_cache(1, 4, 1).layers[0].keys.dtype == jnp.bfloat16
    assert logits.dtype == jnp.float32
    assert 0 < np.abs(logits - full_pass(build("gemma", False), TOKENS)).mean() < 0.1


@pytest.mark.parametrize("name", CONFIGS)
def test_a_pass_lowers_for_accelerators_with_no_custom_call(name):
    traced = full_pass.trace(build(name, False, dtype="bfloat16"), TOKENS)
    for platform in ("tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "dot_general" in text and "custom_call" not in text


def test_a_seed_gives_one_random_model_with_sharp_logits():
    logits = full_pass(build("llama", False), TOKENS)
    assert 2 < logits.std() < 4
    other = random_transformer(LLAMA, seed=1, native=False)
    assert np.abs(full_pass(other, TOKENS) - logits).mean() > 1
    default = random_transformer(LLAMA)
    np.testing.assert_allclose(full_pass(default, TOKENS), logits, atol=1e-4)


def test_rotary_angles_are_accurate_far_into_a_text():
    positions = np.array([[256, 257, 4095, 8191]])
    exact = positions[..., None] * 1e5 ** -(np.arange(32) / 32)
    cos, sin = jax.jit(lambda positions: Rope(1e5).angles(positions, 64))(positions)
    np.testing.assert_allclose(cos, np.cos(exact), atol=1e-3)
    np.testing.assert_allclose(sin, np.sin(exact), atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"layers": 0}, {"windows": ()}, {"windows": (0,)}, {"activation": "tanh"}, {"kv_heads": 3}],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(SpecdecError):
        TransformerConfig(**settings)
