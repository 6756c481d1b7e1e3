"""What XLA is given, and what it makes of it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Sampling, SpecdecError, drafters
from specdec.decoding import compiling, loop, parallel, slices
from specdec.models import TransformerConfig, random_transformer
from specdec.processors import LogitBias, MinTokens, Penalties
from tests.drafters.table import DRAFTERS
from tests.lowering import program_arguments
from tests.scripts import run

pytestmark = pytest.mark.optimized

CONFIG = TransformerConfig(vocab_size=32, max_context=64)


def lowered(model, drafter, budget=8):
    decoder, inputs = program_arguments(model, [[1, 2, 3]], drafter=drafter, max_new_tokens=budget)
    return loop.run.lower(decoder, inputs)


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
def test_no_program_copies_a_pool_or_weights(name, monkeypatch):
    # The smallest of these weights, and each cache, outweighs every activation.
    sizes = dict(width=1024, heads=8, kv_heads=8, head_dim=128, mlp_width=1024, layers=1)
    config = TransformerConfig(vocab_size=1024, **sizes)
    model, small = random_transformer(config), random_transformer(config, 1)
    drafter, programs, step = DRAFTERS[name](model, small), {}, parallel.step

    def spy(program, *arguments):
        programs[program] = step.lower(program, *arguments)
        return step(program, *arguments)

    monkeypatch.setattr(parallel, "step", spy)
    specdec.generate(model, [[1] * 40] * 2, drafter=drafter, max_new_tokens=2, batch_size=1)
    assert {slices.begin, slices.read, slices.advance} <= programs.keys()
    for program, each in programs.items():
        # Only the first one makes the pools.
        hlo = each.compile().as_text().replace("ENTRY", "ENTRY" * (program is slices.allocate))
        assert moved_inside_loops(hlo, 1024 * 1024) == []
    if name == "draft":
        whole = lowered(model, drafter, budget=1000).compile().as_text()
        assert moved_inside_loops(whole, 1024 * 1024) == []


@pytest.fixture
def lowerings(monkeypatch):
    """Counts the programs that are lowered from now on."""
    monkeypatch.setattr(compiling, "make_room", lambda: None)
    events = []

    def listen(event, *_, **__):
        events.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_new_values_compile_nothing(target, draft, lowerings):
    run(target, [1, 2], drafter=drafters.DraftModel(draft))
    other, smaller = random_transformer(CONFIG, 5), random_transformer(CONFIG, 6, quantize="int4")
    lowerings.clear()
    sampling = Sampling(temperature=1, top_k=np.int64(3), top_p=0.5, repetition_penalty=2)
    options = dict(sampling=sampling, seed=2**50, max_new_tokens=33, eos_ids=[1, 2])
    prompts = [[token] * 30 for token in range(6)]
    assert len(run(other, prompts, drafter=drafters.DraftModel(smaller, 4), **options)) == 6
    assert not lowerings
    run(target, [1, 2], drafter=drafters.Lookup(length=2))
    assert lowerings


def test_all_slices_of_a_stream_share_one_program(lowerings):
    drafter = drafters.Merge([drafters.Lookup(1)])
    pieces = specdec.stream(specdec.testing.TableModel.repetitive(), [0], drafter=drafter)
    next(pieces)
    lowerings.clear()
    assert len(list(pieces)) == 255 and not lowerings


def test_a_warm_engine_compiles_nothing_whatever_comes(lowerings):
    config = TransformerConfig(vocab_size=32, max_context=8192, layers=1)
    target = random_transformer(config)
    with specdec.Engine(target, drafter=drafters.DraftModel(target, 2), batch_size=3) as engine:
        engine.warm_up()
        lowerings.clear()
        asked = [
            ([1] * 3000, dict(max_new_tokens=40, processors=[Penalties(1, 1)])),
            ([1], dict(max_new_tokens=10**6, eos_ids=range(8), sampling=Sampling(2), seed=0)),
            ([1] * 3100, dict(top_logprobs=20, processors=[MinTokens(3), LogitBias({1: 2})])),
            ([2] * 40, dict(max_new_tokens=0)),
        ]
        results = [x.result() for x in [engine.submit(prompt, **own) for prompt, own in asked]]
    assert results[2].stats.reused_tokens == 2999 and not lowerings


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
