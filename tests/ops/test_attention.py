import dataclasses

import jax
import numpy as np
import pytest

from specdec import ops
from specdec.errors import SpecdecError
from specdec.ops.cross_attention import cross_attention
from specdec.ops.platforms import tuned

HEADS, TOKENS, SLOTS = 2, 20, 24


@dataclasses.dataclass
class Case:
    """Three rows of random trees, in a cache that holds NaN wherever nothing was written."""

    group: int
    depth: int
    capacity: int
    options: dict
    rotated: int = 0

    def build(self, seed):
        rng = np.random.default_rng(seed)
        length = np.array([self.capacity - SLOTS, rng.integers(70), 0], np.int32)
        start = np.array([6, rng.integers(4), 0], np.int32)
        count = np.array([SLOTS - 6, rng.integers(TOKENS), seed % 2 * TOKENS], np.int32)
        parents = (np.arange(SLOTS) - rng.geometric(0.6, (3, SLOTS))).clip(-1).astype(np.int32)
        positions = np.zeros((3, TOKENS), np.int32)
        parts = self.group + self.options.get("kv_parts", 2)
        qkv = rng.standard_normal((3, TOKENS, HEADS, parts, self.depth), np.float32)
        caches = rng.standard_normal((2, 3, HEADS, self.capacity, self.depth), np.float32)
        for b in range(3):
            caches[:, b, :, length[b] + start[b] :] = qkv[b, count[b] :] = np.nan
            for t in range(count[b]):
                positions[b, t] = length[b] + len(path_to(start[b] + t, parents[b])) - 1
        return qkv, ops.KV(*caches), ops.Layout(length, start, count, parents, positions)

    def rotary(self, positions):
        angles = positions[..., None] * 0.7 ** np.arange(self.rotated // 2, dtype=np.float32)
        return (np.float32(np.cos(angles)), np.float32(np.sin(angles))) if self.rotated else None

    def run(self, qkv, kv, layout, native):
        rotary = self.rotary(layout.positions)
        result = ops.attention(qkv, kv, layout, native=native, rotary=rotary, **self.options)
        return jax.tree.map(np.array, result)


NORM = ops.Norm(np.linspace(0.5, 2, 22, dtype=np.float32), eps=0.01)
CENTERED = ops.Norm(NORM.scale[::-1], NORM.scale / 4, 0.02, True)
SINKS = np.float32([[3, -2], [8, 0]])
UNIT = ops.Norm(np.ones(512, np.float32))
BIAS = np.random.default_rng(0).standard_normal((HEADS, 2, 9), np.float32)
CASES = {
    "key_is_value": Case(
        2, 512, 1150, dict(scale=0.05, window=500, kv_parts=1, value_norm=UNIT, sinks=SINKS), 512
    ),
    "grouped": Case(3, 64, 700, dict(scale=0.2), rotated=64),
    "wide": Case(1, 128, 600, dict(scale=0.1, window=290)),
    "biased": Case(2, 16, 600, dict(scale=0.3, position_bias=BIAS)),
    "odd": Case(
        2, 22, 100, dict(scale=0.5, window=5, soft_cap=3.0, query_norm=NORM, key_norm=CENTERED), 10
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def path_to(slot, parents):
    return [] if slot < 0 else [*path_to(parents[slot], parents), slot]


def prepare(x, norm, rotary, b, t):
    if norm is not None:
        x = x - norm.center * x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * norm.scale
        x = x if norm.bias is None else x + norm.bias
    if rotary is None:
        return x
    cos, sin = (table[b, t] for table in rotary)
    low, high, rest = np.split(x, [len(cos), 2 * len(cos)], axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


def reference(case, qkv, kv, layout):
    keys, values, rotary = kv.keys.copy(), kv.values.copy(), case.rotary(layout.positions)
    out = np.zeros((3, TOKENS, HEADS, case.group, case.depth))
    views = []
    for b, length in enumerate(layout.length):
        for t in range(layout.count[b]):
            slot = layout.start[b] + t
            key = prepare(qkv[b, t, :, case.group], case.options.get("key_norm"), rotary, b, t)
            value = prepare(qkv[b, t, :, -1], case.options.get("value_norm"), None, b, t)
            keys[b, :, length + slot], values[b, :, length + slot] = key, value
            seen = [*range(length), *(length + s for s in path_to(slot, layout.parents[b]))]
            seen = seen[-case.options.get("window", len(seen)) :]
            if not layout.is_causal:
                seen += range(length + slot + 1, length + layout.start[b] + layout.count[b])
            views.append((b, t, seen))
    for b, t, seen in views:
        queries = prepare(qkv[b, t, :, : case.group], case.options.get("query_norm"), rotary, b, t)
        scores = queries.astype(float) @ keys[b][:, seen].swapaxes(1, 2) * case.options["scale"]
        if "position_bias" in case.options:
            scores += BIAS[:, :, np.arange(1 - len(seen), 1).clip(-4) + 4]
        if cap := case.options.get("soft_cap"):
            scores = cap * np.tanh(scores / cap)
        weights = np.exp(scores)
        mass = weights.sum(-1) + np.exp(case.options.get("sinks", -np.inf))
        out[b, t] = weights / mass[..., None] @ values[b][:, seen]
    return out.reshape(3, TOKENS, -1), ops.KV(keys, values)


def check_against_reference(case, native):
    for seed in range(3):
        inputs = case.build(seed)
        actual, expected = case.run(*inputs, native), reference(case, *inputs)
        assert np.isfinite(actual[0]).all()
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), actual, expected)


@each_case
def test_native_attention_matches_numpy(isa, case):
    check_against_reference(case, native=True)


@each_case
def test_xla_attention_matches_numpy(case):
    check_against_reference(case, native=False)


@each_case
def test_a_token_in_a_tree_has_the_same_bits_as_alone_after_its_path_is_committed(isa, case):
    qkv, kv, layout = case.build(1)
    tree, written = case.run(qkv, kv, layout, native=True)
    for b in range(3):
        length = layout.length[b]
        for t in range(0, layout.count[b], 2):
            ancestors = path_to(layout.start[b] + t, layout.parents[b])[:-1]
            seen = [*range(length), *(length + slot for slot in ancestors)]
            caches = np.full((2, 1, HEADS, case.capacity + 9, case.depth), 1e38, np.float32)
            caches[:, 0, :, : len(seen)] = written.keys[b][:, seen], written.values[b][:, seen]
            alone = ops.Layout(*map(np.int32, ([len(seen)], [0], [1], [[-1]], [[len(seen)]])))
            out, _ = case.run(qkv[b, t][None, None], ops.KV(*caches), alone, native=True)
            np.testing.assert_array_equal(out[0, 0], tree[b, t])


@pytest.mark.parametrize(
    ("name", "native"), [("grouped", True), ("odd", True), ("odd", False)], ids=str
)
def test_a_chain_that_is_not_causal_sees_its_later_tokens(kernels, name, native):
    qkv, kv, layout = CASES[name].build(1)
    chain = np.tile(np.arange(SLOTS, dtype=np.int32) - 1, (3, 1))
    positions = np.int32((layout.length + layout.start)[:, None] + np.arange(TOKENS))
    layout = dataclasses.replace(layout, parents=chain, positions=positions, is_causal=False)
    actual = CASES[name].run(qkv, kv, layout, native)[0]
    np.testing.assert_allclose(actual, reference(CASES[name], qkv, kv, layout)[0], atol=2e-5)


@pytest.mark.parametrize("native", [False, True])
def test_cross_attention_sees_the_whole_source_with_a_bias_in_both_directions(kernels, native):
    rng = np.random.default_rng(0)
    queries = rng.standard_normal((2, 70, HEADS, 22), np.float32)
    keys, values = rng.standard_normal((2, 2, HEADS, 80, 22), np.float32)
    length, count = np.int32([80, 3]), np.int32([70, 9])
    options = dict(native=native, scale=0.5, position_bias=BIAS[:, :1])
    actual = cross_attention(queries, ops.KV(keys, values), length, count, **options)
    for b in range(2):
        offsets = np.arange(length[b]) - np.arange(count[b])[:, None]
        scores = np.einsum("thd,hcd->htc", queries[b, : count[b]], keys[b, :, : length[b]])
        weights = np.exp(scores / 2 + BIAS[:, 0, offsets.clip(-4, 4) + 4])
        mixed = weights / weights.sum(-1, keepdims=True) @ values[b, :, : length[b]]
        np.testing.assert_allclose(actual[b, : count[b]], np.hstack(mixed), atol=2e-5)


def as_ring(kv, ends, size):
    """The last `size` entries before each row's end, and NaN in every other place."""
    rings = np.full((2, *kv.keys.shape[:2], size, kv.keys.shape[3]), np.nan, np.float32)
    for b, end in enumerate(ends):
        kept = np.arange(max(end - size, 0), end)
        for ring, cache in zip(rings, (kv.keys, kv.values), strict=True):
            ring[b][:, kept % size] = cache[b][:, kept]
    return ops.KV(*rings, is_ring=True)


def check_ring(case, native, atol):
    size = case.options["window"] - 1 + SLOTS
    for seed in range(2):
        qkv, kv, layout = case.build(seed)
        first = layout.length + layout.start
        expected, written = case.run(qkv, kv, layout, native)
        actual = case.run(qkv, as_ring(kv, first, size), layout, native)
        assert np.isfinite(actual[0]).all()
        expected = expected, as_ring(written, first + layout.count, size)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, atol), actual, expected)


@pytest.mark.parametrize("name", ["key_is_value", "wide", "odd"])
def test_a_native_ring_gives_the_bits_of_a_whole_cache(isa, name):
    check_ring(CASES[name], native=True, atol=0)


@pytest.mark.parametrize("name", ["key_is_value", "odd"])
def test_an_xla_ring_matches_a_whole_cache(name):
    check_ring(CASES[name], native=False, atol=1e-5)


CAPPED = Case(4, 16, 2300, dict(scale=0.3, window=2200, soft_cap=3.0))


@pytest.mark.parametrize("capacity", [2300, pytest.param(4700, marks=pytest.mark.slow)])
def test_a_gpus_xla_attention_matches_numpy_and_keeps_nan_to_the_tokens_that_see_it(capacity):
    case = dataclasses.replace(CAPPED, capacity=capacity)
    for seed in range(2):
        qkv, kv, layout = case.build(seed)
        qkv[0, 3, :, -1] = np.nan
        expected = reference(case, qkv, kv, layout)[0]
        assert 0 < np.isnan(expected[0, :, 0]).sum() < layout.count[0]
        kv = dataclasses.replace(kv, values=np.nan_to_num(kv.values, nan=1e30))
        with tuned(forms="gpu"):
            np.testing.assert_allclose(case.run(qkv, kv, layout, False)[0], expected, atol=2e-5)


def as_chain(layout, is_causal):
    chain = np.tile(np.arange(SLOTS, dtype=np.int32) - 1, (3, 1))
    positions = np.int32((layout.length + layout.start)[:, None] + np.arange(TOKENS))
    return ops.Layout(layout.length, layout.start, layout.count, chain, positions, is_causal, True)


@pytest.mark.slow
def test_a_gpus_xla_attention_reads_a_chain_in_a_ring():
    case = CASES["wide"]
    qkv, kv, layout = case.build(1)
    layout = as_chain(layout, is_causal=False)
    ring = as_ring(kv, layout.length + layout.start, case.options["window"] - 1 + SLOTS)
    ring = dataclasses.replace(ring, values=np.nan_to_num(ring.values, nan=1e30))
    with tuned(forms="gpu"):
        actual = case.run(qkv, ring, layout, native=False)[0]
    np.testing.assert_allclose(actual, reference(case, qkv, kv, layout)[0], atol=2e-5)


@pytest.mark.parametrize("native", [False, True])
def test_queries_alone_read_what_another_call_wrote(kernels, native):
    case = CASES["odd"]
    qkv, kv, layout = case.build(1)
    expected = case.run(qkv, kv, layout, native)
    reader = dataclasses.replace(case, options=case.options | dict(kv_parts=0))
    actual = reader.run(qkv[:, :, :, :-2], expected[1], layout, native)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), actual, expected)


@pytest.mark.parametrize("native", [False, True])
def test_tokens_that_would_overwrite_the_window_of_a_ring_are_dead(kernels, native):
    case = CASES["odd"]
    qkv, kv, layout = case.build(1)
    ring = as_ring(kv, layout.length + layout.start, case.options["window"] - 1 + 10)
    out, _ = case.run(qkv, ring, layout, native)
    live = 10 - layout.start[0]
    np.testing.assert_allclose(
        out[0, :live], reference(case, qkv, kv, layout)[0][0, :live], 0, 2e-5
    )
    assert not out[0, live:].any()


def test_native_tokens_that_overflow_the_cache_write_nothing(kernels):
    case = CASES["odd"]
    qkv, kv, layout = case.build(1)
    layout = dataclasses.replace(layout, length=np.int32([case.capacity, -1, 2**31 - 1]))
    out, written = case.run(qkv, kv, layout, native=True)
    assert not out.any()
    np.testing.assert_array_equal(written.keys, kv.keys)


def test_xla_attention_has_finite_gradients():
    case = CASES["odd"]
    qkv, kv, layout = case.build(1)

    def loss(qkv):
        return ops.attention(qkv, kv, layout, native=False, scale=0.3)[0].sum()

    gradient = np.asarray(jax.jit(jax.grad(loss))(np.nan_to_num(qkv)))
    assert np.isfinite(gradient).all()
    assert gradient[2, 5].all()


@pytest.mark.parametrize("native", [False, True])
def test_keep_path_moves_only_the_kept_slots(kernels, native):
    caches = np.random.default_rng(0).standard_normal((2, 2, 3, HEADS, 12, 5), np.float32)
    length, count = np.int32([4, 0, 9]), np.int32([3, 0, 2])
    path = np.int32([[1, 2, 7, 0], [3, 4, 5, 6], [0, 2, 99, 99]])
    kept = ops.keep_path([ops.KV(*layer) for layer in caches], length, path, count, native=native)
    expected = caches.copy()
    expected[:, :, 0, :, 4:7] = caches[:, :, 0][..., [5, 6, 11], :]
    expected[:, :, 2, :, 10] = caches[:, :, 2, :, 11]
    np.testing.assert_array_equal([(kv.keys, kv.values) for kv in kept], expected)


@pytest.mark.parametrize("native", [False, True])
def test_keep_path_wraps_around_a_ring(kernels, native):
    entries = np.arange(7, dtype=np.float32).reshape(1, 1, 7, 1)
    kvs = [ops.KV(entries, -entries, is_ring=True)]
    (kept,) = ops.keep_path(
        kvs, np.int32([19]), np.int32([[1, 2, 4]]), np.int32([3]), native=native
    )
    assert kept.keys.ravel().tolist() == (-kept.values).ravel().tolist() == [2, 1, 2, 3, 4, 6, 0]


def test_bad_arguments_are_refused():
    qkv, kv, layout = CASES["odd"].build(0)
    with pytest.raises(SpecdecError, match="does not fit"):
        ops.attention(qkv[:2], kv, layout, native=False, scale=1.0)
    with pytest.raises(SpecdecError, match="window"):
        ops.attention(qkv, kv, layout, native=False, scale=1.0, window=0)
    with pytest.raises(SpecdecError, match="ring needs a window"):
        ops.attention(qkv, dataclasses.replace(kv, is_ring=True), layout, native=False, scale=1.0)
    with pytest.raises(SpecdecError, match="float32 cache"):
        ops.attention(
            qkv, jax.tree.map(lambda x: x.view(np.int32), kv), layout, native=True, scale=1.0
        )
