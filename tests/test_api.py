"""Text in and out: stop strings, streams and bad input."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

import specdec
from specdec import Sampling, SpecdecError, drafters
from specdec.contracts import ModelInfo
from specdec.runtime.batch import Batch
from specdec.testing import TableModel
from specdec.text.tokenizer import Tokenizer
from tests.checkpoints import write_tokenizer
from tests.scripts import run

SENTENCE = " one café, two teas; END of it all. More"


def byte_tokenizer(swap=False):
    """One token a byte, and a decoder that drops a leading space, as Llama's does."""
    vocabulary = {f"<0x{byte:02X}>" if byte > 126 else chr(byte): byte for byte in range(256)}
    if swap:
        vocabulary |= {"a": ord("b"), "b": ord("a")}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    decoders = tokenizers.decoders
    steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend)


@specdec.pytree
class Reciter(TableModel):
    info: ModelInfo = specdec.static(default=ModelInfo())
    max_context = 64


def reciter(tokens, tokenizer=None):
    """Says `tokens` after any prompt of two. Its head has 16 more ids than its tokenizer."""
    table = 9 * np.eye(272, dtype=np.float32)[np.resize([0, *tokens], 64), None]
    return Reciter(table, ModelInfo("reciter", tokenizer or byte_tokenizer()))


MODEL = reciter(SENTENCE.encode())
METHODS = {"plain": None, "draft": drafters.DraftModel(MODEL, 8), "jacobi": drafters.Jacobi(16)}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("stop", "ends_with"),
    [("ne", "ne"), ("é, t", "é, t"), (["END", "s; E"], "s; E"), (["all.", "zzz"], "all.")],
)
def test_a_stop_string_cuts_text_ids_and_logprobs(method, stop, ends_with):
    options = dict(drafter=METHODS[method], stop=stop, max_new_tokens=40)
    result = run(MODEL, "Hi", **options)
    text = SENTENCE[: SENTENCE.index(ends_with)]
    assert (result.text, result.finish_reason) == (text, "stop")
    assert bytes(result.tokens).decode() == text + ends_with
    assert len(result.logprobs) == len(result.stats.from_drafter) == len(result.tokens)
    pieces = list(specdec.stream(MODEL, "Hi", batch_size=4, seed=0, **options))
    assert "".join(piece.text for piece in pieces) == text
    assert pieces[-1].result == result


def test_a_stop_string_is_found_though_an_unfinished_character_follows_it():
    model = reciter("é€x".encode())
    result = run(model, "Hi", drafter=drafters.DraftModel(model, 8), stop="é", max_new_tokens=3)
    assert (result.text, len(result.tokens), result.finish_reason) == ("", 2, "stop")


def test_special_tokens_can_stop_an_answer_or_stay_in_its_text(tmp_path):
    tokenizer = Tokenizer.from_folder(write_tokenizer(tmp_path))
    model, prompt = reciter(tokenizer.encode("<s>b</s>c", special_tokens=False), tokenizer), [9, 9]
    kept = run(model, prompt, skip_special_tokens=False, max_new_tokens=4)
    assert [span.text for span in kept._spans()] == ["<s>", "b", "</s>", "c"]
    stopped = run(model, prompt, stop="</s>c")
    assert (stopped.text, stopped.tokens, stopped.finish_reason) == ("b", kept.tokens, "stop")


def test_rows_stop_on_their_own_and_the_prompt_stops_nothing():
    results = run(MODEL, ["Hi", "a one", "one" * 9], drafter=METHODS["draft"], stop=["one", "two"])
    assert [result.text for result in results[:2]] == [" ", "e café, "]
    assert [result.finish_reason for result in results] == ["stop", "stop", "length"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("eos", [(), [ord(";")]])
def test_a_stream_adds_up_to_the_result(method, eos):
    options = dict(drafter=METHODS[method], eos_ids=eos, max_new_tokens=41, seed=0, batch_size=4)
    result = specdec.generate(MODEL, "Hi", **options)
    pieces = list(specdec.stream(MODEL, "Hi", stop="teaspoon", **options))
    assert result.text == (SENTENCE.split(";")[0] if eos else SENTENCE)
    assert "".join(piece.text for piece in pieces) == result.text
    assert [piece.token for piece in pieces] == result.tokens
    assert [piece.from_drafter for piece in pieces] == result.stats.from_drafter
    assert [piece.result for piece in pieces] == [None] * (len(pieces) - 1) + [result]


def test_a_stream_without_tokens_still_ends_with_its_result():
    (piece,) = specdec.stream(MODEL, "Hi", max_new_tokens=0, batch_size=4)
    assert (piece.text, piece.token, piece.result.finish_reason) == ("", None, "length")


def test_streaming_leaves_a_drafters_own_arrays_usable():
    table = specdec.decode(MODEL, [[1]], max_new_tokens=3, drafter=drafters.Recycling()).drafter
    options = dict(drafter=drafters.Recycling(table=table["table"][0]), max_new_tokens=5)
    first, second = ([p.text for p in specdec.stream(MODEL, "Hi", **options)] for _ in range(2))
    assert first == second == list(SENTENCE[:5])


@pytest.mark.parametrize("method", ["plain", "jacobi"])
def test_an_id_that_the_tokenizer_lacks_gives_no_text(method):
    result = run(reciter([97, 260, 98]), "Hi", drafter=METHODS[method], max_new_tokens=3)
    assert (result.tokens, result.text) == ([97, 260, 98], "ab")


def test_a_different_tokenizer_is_named():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(256)}))
    for tokenizer in (byte_tokenizer(swap=True), Tokenizer(words)):
        with pytest.raises(SpecdecError, match="different tokenizer"):
            run(MODEL, "Hi", drafter=drafters.DraftModel(reciter([1], tokenizer)))


def test_a_draft_may_have_other_special_tokens():
    def model(*special):
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
        backend.add_special_tokens(list(special))
        return reciter([1], Tokenizer(backend))

    drafters.DraftModel(model("<eos>", "<r0>", "<r1>")).check(model("<end>", "<think>", "<r0>"))


def test_prompts_come_in_every_form():
    ids = [72, 105]
    one = run(MODEL, "Hi")
    assert one.prompt_tokens == ids
    assert run(MODEL, ids) == run(MODEL, tuple(ids)) == run(MODEL, np.array(ids)) == one
    assert run(MODEL, ["Hi"]) == run(MODEL, [ids]) == run(MODEL, np.array([ids])) == [one]
    assert json.loads(json.dumps(one.to_dict()))["stats"]["tokens_per_round"] == 1


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (["Hi", []], {}, "Prompt 1 is empty"),
        ("x" * 64, {}, "64 tokens.*holds 64"),
        ([5, 272], {}, "0 to 271, not 272"),
        ([-1], {}, "0 to 271"),
        ([1.5], {}, "whole number"),
        (None, {}, "A prompt is"),
        (b"Hi", {}, "bytes"),
        ([{"role": "user"}], {}, "message"),
        ([{"role": "user", "content": "Hi"}], {}, "chat template"),
        ("Hi", {"max_new_tokens": -1}, "max_new_tokens"),
        ("Hi", {"max_new_tokens": float("nan")}, "max_new_tokens"),
        ("Hi", {"batch_size": 0}, "batch_size"),
        ("Hi", {"batch_size": 2**31 - 1}, "GB is available"),
        ("Hi", {"seed": -1}, "seed"),
        ("Hi", {"seed": [1, 2]}, "seed has 2 entries for 1"),
        ("Hi", {"stop": ""}, "stop"),
        ("Hi", {"eos_ids": 3}, "eos_ids"),
        ("Hi", {"eos_ids": [999]}, "eos_ids"),
        ("Hi", {"chat": "false"}, "True or False"),
        ([5], {"chat": {}}, "True or False"),
        ("Hi", {"skip_special_tokens": "no"}, "True or False"),
        ("Hi", {"chat_options": {"tools": []}}, "reciter has none"),
        ("Hi", {"sampling": "checkpoint"}, "no sampling settings"),
        ("Hi", {"drafter": MODEL}, "DraftModel"),
        ("Hi", {"verifier": specdec.verifiers.Rejection}, "the class Rejection"),
        ("Hi", {"sampling": {"temperature": 1}}, "Sampling"),
    ],
)
def test_bad_input_is_refused_before_anything_compiles(prompt, options, message, monkeypatch):
    monkeypatch.delattr(Batch, "begin")
    for call in (specdec.generate, specdec.stream)[: 1 if prompt == ["Hi", []] else 2]:
        with pytest.raises(SpecdecError, match=message):
            call(MODEL, prompt, **options)


def test_a_huge_prompt_is_refused_without_tokenizing_it(monkeypatch):
    monkeypatch.delattr(Tokenizer, "encode")
    with pytest.raises(SpecdecError, match="100,000,000 characters"):
        specdec.generate(MODEL, "x" * 100_000_000)


def test_a_model_without_a_tokenizer_takes_only_ids():
    bare = dataclasses.replace(MODEL, info=ModelInfo())
    assert run(bare, [1, 2], sampling=Sampling(), max_new_tokens=2).tokens == list(b" o")
    with pytest.raises(SpecdecError, match="token ids"):
        run(bare, "Hi")
    with pytest.raises(SpecdecError, match="eos_ids"):
        run(bare, [1], stop="x")


def test_the_library_is_light_and_ignores_a_notebooks_arguments():
    program = """
import sys, specdec
from absl import flags
from jax._src import xla_bridge
assert not {"matplotlib", "orbax", "optax", "torch"} & set(sys.modules)
assert not xla_bridge.backends_are_initialized()
model = specdec.testing.TableModel.repetitive()
print([specdec.generate(model, [0], max_new_tokens=2).tokens for _ in range(2)])
assert not flags.FLAGS.is_parsed() and "target" not in flags.FLAGS
"""
    command = [sys.executable, "-c", program, "-f", "kernel.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "[[1, 2], [1, 2]]\n", done.stderr


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: specdec.decode(MODEL, "Hi", max_new_tokens=1), "tokens must be integers"),
        (lambda: specdec.decode(MODEL, [[1], [1, 2]], max_new_tokens=1), "one length"),
        (lambda: specdec.decode(MODEL, [[1]], max_new_tokens=None), "max_new_tokens"),
        (lambda: specdec.decode(MODEL, [[1]], max_new_tokens=1, seeds=["a"]), "seeds"),
        (lambda: specdec.stream(MODEL, "Hi", temperature=1), "no option 'temperature'"),
        (lambda: specdec.rounds(MODEL, "Hi", eager="no"), "eager"),
        (lambda: specdec.load("name", replicate="no"), "replicate"),
        (lambda: specdec.cache_compilations(3), "a path"),
        (lambda: drafters.Costs("fast"), "pass times"),
        (lambda: specdec.testing.check_drafter("lookup"), "a Drafter"),
    ],
)
def test_a_wrong_type_is_named(call, message):
    with pytest.raises(SpecdecError, match=message):
        call()
