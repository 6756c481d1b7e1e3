"""Long waits: slices, Ctrl-C, notices, and the bound on compiled programs."""

import itertools
import logging
import math
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import specdec
from specdec import ModelInfo, Sampling, SpecdecError, drafters
from specdec.decoding import compiling, notices
from specdec.methods.setups import Setup
from specdec.models import TransformerConfig, random_transformer
from specdec.runtime import turns
from specdec.testing import TableModel

MODEL = TableModel.repetitive()


@pytest.mark.slow
def test_slices_give_what_the_whole_program_gives(monkeypatch):
    sizes = itertools.cycle([1, 3])
    monkeypatch.setattr(turns.Pace, "note", lambda x, *_: setattr(x, "size", x.unit * next(sizes)))
    config = TransformerConfig(vocab_size=32, max_context=256, layers=1)
    target, lengths = random_transformer(config), [200, 3, 77]
    drafter = drafters.Merge([drafters.DraftModel(target, 3)])
    tokens = np.random.default_rng(0).integers(0, 32, (3, 200))
    options = dict(drafter=drafter, sampling=Sampling(1), max_new_tokens=56)
    whole = specdec.decode(target, tokens, lengths, **options)
    prompts = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    results = specdec.generate(target, prompts, seed=[0, 1, 2], **options)
    assert [result.tokens for result in results] == whole.tokens[:, :56].tolist()
    assert [result.stats.rounds for result in results] == whole.rounds.tolist()
    logprobs = [result.logprobs for result in results]
    np.testing.assert_allclose(logprobs, whole.logprobs[:, :56], atol=1e-5 * (not target.native))


def test_slices_grow_while_they_are_short_and_shrink_when_long(monkeypatch):
    monkeypatch.setattr(turns.time, "perf_counter", lambda: 0)
    pace, sizes = turns.Pace(8, 0.25), []
    for work, seconds in ((8, 0.001), (128, 0.125), (5, 0.1), (256, 30)):
        pace.note(work, -seconds)
        sizes.append(pace.size)
    assert sizes == [128, 256, 256, 8]


@pytest.mark.slow
@pytest.mark.parametrize("prompt", [1, 400_000])
def test_ctrl_c_ends_a_decode_of_hours_and_frees_the_device(prompt):
    program = f"""
import signal, specdec
from specdec.models import TransformerConfig, random_transformer
from specdec.runtime.turns import Pace
signal.signal(signal.SIGINT, signal.default_int_handler)
model = random_transformer(TransformerConfig(vocab_size=32, max_context=2**19, layers=1))
note, calls = Pace.note, []
def telling(*arguments):
    calls.append(note(*arguments))
    if len(calls) == 4:
        print("running", flush=True)
Pace.note = telling
try:
    specdec.generate(model, [1] * {prompt}, max_new_tokens=2**19)
except KeyboardInterrupt:
    print(specdec.generate(model, [1], max_new_tokens=2**19, eos_ids=range(8)).finish_reason)
"""
    child = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True)
    try:
        assert child.stdout.readline() == "running\n"
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=60)[0] == "eos\n"
    finally:
        child.kill()


def test_a_long_compilation_is_announced_while_it_lasts(monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(compiling, "say", lambda _: said.set())
    monkeypatch.setattr(compiling, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(compiling._process, "said", -math.inf)
    assert not jax.jit(lambda: said.wait(0.05))()
    with compiling.announced():
        assert jax.jit(lambda: said.wait(30))()


def test_programs_are_dropped_when_mappings_run_short(monkeypatch):
    cleared, counts = [], iter([100, 60_000, 40_000, 45_000])
    monkeypatch.setattr(compiling, "_process", compiling._Process())
    monkeypatch.setattr(compiling, "_mappings", lambda: next(counts))
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(size))
    for size in range(3):
        jax.jit(lambda x: x)(np.zeros(size))
        compiling.make_room()
        compiling.make_room()
    assert cleared == [1] * (sys.platform == "linux")


@specdec.pytree
class Opinionated(TableModel):
    info: ModelInfo = specdec.static(default=ModelInfo("hot", sampling={"temperature": 9.0}))


def test_progress_and_unused_sampling_settings_are_logged(monkeypatch, caplog):
    monkeypatch.setattr(notices, "_FIRST_SECONDS", 0)
    model, options = Opinionated(*jax.tree.leaves(MODEL)), dict(max_new_tokens=9, batch_size=1)
    with caplog.at_level(logging.INFO, "specdec"):
        greedy = specdec.generate(model, [[0]] * 3, **options)[0]
    assert "Prompts answered: 1 of 3." in caplog.messages
    assert caplog.text.count("temperature=9.0") == 1
    own, hot = (
        specdec.generate(model, [0], sampling=sampling, seed=0, **options)
        for sampling in ("checkpoint", Sampling(9))
    )
    assert own.tokens == hot.tokens != greedy.tokens


def test_the_flags_for_text_reach_generate():
    model, flags = Opinionated(*jax.tree.leaves(MODEL)), dict(eos_ids=[], skip_special_tokens=False)
    setup = Setup(
        "t", method="plain", sampling="checkpoint", top_k=2, chat_options={"a": 1}, **flags
    )
    options = setup.options(model, [])
    assert options["sampling"] == Sampling(9, 2) and options["chat_options"] == {"a": 1}
    assert (options["eos_ids"], options["skip_special_tokens"]) == ((), False)
    for bad in ({"chat_options": "{a}"}, {"chat_options": "[]"}, {"sampling": "own"}):
        with pytest.raises(SpecdecError, match=next(iter(bad))):
            Setup("t", **bad)
