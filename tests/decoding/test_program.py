"""What XLA is given, and what it makes of it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Sampling, SpecdecError, drafters
from specdec.decoding import compiling, loop, parallel
from specdec.models import TransformerConfig, random_transformer
from specdec.runtime import scheduling
from tests.drafters.table import DRAFTERS
from tests.scripts import run

pytestmark = pytest.mark.optimized

CONFIG = TransformerConfig(vocab_size=32, max_context=64)


def lowered(model, drafter, budget=8):
    job = next(scheduling.plan(model, [[1, 2, 3]], drafter=drafter, max_new_tokens=budget))
    return loop.run.lower(job.decoder, job.request)


def test_prefill_and_loop_are_one_program_without_the_host(target, draft):
    text = lowered(target, DRAFTERS["auto"](target, draft)).as_text()
    assert "stablehlo.while" in text
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)", text)


def test_the_program_does_not_grow_with_the_weights(target):
    large = random_transformer(TransformerConfig(vocab_size=32, max_context=64, mlp_width=4096))
    sizes = [len(lowered(m, drafters.DraftModel(m)).as_text()) for m in (target, large)]
    assert sizes[1] < 1.02 * sizes[0]


def moved_inside_loops(hlo, elements):
    """Instructions outside the entry computation that rewrite at least that many elements."""
    loops = re.sub(r"^ENTRY.*?^}", "", hlo, flags=re.DOTALL | re.MULTILINE)
    pattern = r"= \w+\[([\d,]+)\]\S* (?:copy|concatenate|convert|transpose|pad)\(.*"
    found = re.finditer(pattern, loops)
    return [m[0] for m in found if np.prod(np.array(m[1].split(","), int)) >= elements]


def test_the_check_for_copies_finds_one():
    def grow(_, cache):
        return jnp.concatenate([cache[1:], cache[:1] + 1])

    program = jax.jit(lambda cache: jax.lax.fori_loop(0, 9, grow, cache)).lower(jnp.zeros(5000))
    assert moved_inside_loops(program.compile().as_text(), 5000)


@pytest.mark.parametrize("name", ["draft", "auto"])
def test_the_loop_copies_no_cache_and_no_weights(name):
    # The smallest of these weights, and each cache, outweighs every activation.
    sizes = dict(width=1024, heads=8, kv_heads=8, head_dim=128, mlp_width=1024, layers=1)
    config = TransformerConfig(vocab_size=1024, **sizes)
    model, small = random_transformer(config), random_transformer(config, 1)
    hlo = lowered(model, DRAFTERS[name](model, small), budget=1000).compile().as_text()
    assert moved_inside_loops(hlo, 1024 * 1024) == []


def test_new_values_compile_nothing(target, draft, monkeypatch):
    monkeypatch.setattr(compiling, "make_room", lambda: None)
    run(target, [1, 2], drafter=drafters.DraftModel(draft))
    programs, parts = loop.advance._cache_size(), parallel._step._cache_size()
    other, smaller = random_transformer(CONFIG, 5), random_transformer(CONFIG, 6, quantize="int4")
    sampling = Sampling(temperature=1, top_k=np.int64(3), top_p=0.5, repetition_penalty=2)
    options = dict(sampling=sampling, seed=2**50, max_new_tokens=33, eos_ids=[1, 2])
    results = run(other, [[7] * 30] * 6, drafter=drafters.DraftModel(smaller, 4), **options)
    assert len(results) == 6
    assert (loop.advance._cache_size(), parallel._step._cache_size()) == (programs, parts)
    run(target, [1, 2], drafter=drafters.Lookup(length=2))
    assert loop.advance._cache_size() == programs + 1


def test_all_slices_of_a_stream_share_one_program(monkeypatch):
    monkeypatch.setattr(compiling, "make_room", lambda: None)
    programs, drafter = loop.advance._cache_size(), drafters.Merge([drafters.Lookup(1)])
    pieces = specdec.stream(specdec.testing.TableModel.repetitive(), [0], drafter=drafter)
    assert len(list(pieces)) == 256
    assert loop.advance._cache_size() == programs + 1


def test_decode_runs_inside_the_callers_jit(target):
    @jax.jit
    def continued(model, tokens, temperature, budget):
        options = dict(sampling=Sampling(temperature), drafter=drafters.Lookup(), capacity=16)
        lengths, seeds = jnp.array([3, 1, 0]), jnp.array([4, 5, 6])
        return specdec.decode(model, tokens, lengths, max_new_tokens=budget, seeds=seeds, **options)

    decoded = continued(target, jnp.array([[1, 2, 3], [9, -7, 99], [0, 0, 0]]), 0.9, 6)
    plain = run(target, [[1, 2, 3], [9]], sampling=Sampling(0.9), seed=[4, 5], max_new_tokens=6)
    assert decoded.lengths.tolist() == [6, 6, 0]
    assert decoded.tokens[:2, :6].tolist() == [result.tokens for result in plain]


def test_decode_needs_a_capacity_for_a_traced_budget(target):
    with pytest.raises(SpecdecError, match="capacity"):
        jax.jit(lambda n: specdec.decode(target, np.ones((1, 2), int), max_new_tokens=n))(3)
