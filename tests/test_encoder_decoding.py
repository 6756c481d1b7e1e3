"""Whole decodes of T5 and Whisper, and what they refuse."""

import dataclasses
import json
import pickle
import shutil
import subprocess

import jax
import numpy as np
import pytest
import soundfile

import specdec
from specdec import Audio, History, Sampling, SpecdecError, analysis, drafters
from specdec.cli.main import main
from tests import encoders
from tests.checkpoints import edit_json
from tests.encoders import END, WINDOW

pytestmark = pytest.mark.slow

TEXTS = ["a bridge was shut", "the ferry ran all week, and so did the bus"]
CLIPS = [Audio(encoders.sound(WINDOW), 16_000), Audio(encoders.sound(2500, seed=1), 16_000)]
LIMIT = 20


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return specdec.load(encoders.write_t5(tmp_path_factory.mktemp("t5"), is_flan=True))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return specdec.load(encoders.write_whisper(tmp_path_factory.mktemp("whisper")))


def reference_answer(name, source, limit, **options):
    """The decoder's prompt and answer in transformers."""
    model = encoders.reference(name)
    options |= {"force_unique_generate_call": True} if model.config.model_type == "whisper" else {}
    inputs = encoders.reference_inputs(model, source)
    return model.generate(**inputs, max_new_tokens=limit, **options)[0].tolist()


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_a_tree_from_a_draft_model_gives_the_tokens_of_plain_decoding(request, family):
    target, prompts = request.getfixturevalue(family), TEXTS if family == "t5" else CLIPS
    costs = drafters.Costs([1 + 0.02 * drafted for drafted in range(16)], draft_step=0.02)
    drafter = drafters.auto(target, specdec.load(target.info.folder, quantize="int4"), costs=costs)
    for temperature in (0, 1):
        options = dict(sampling=Sampling(temperature), max_new_tokens=LIMIT, eos_ids=())
        drafted = specdec.generate(target, prompts, drafter=drafter, seed=[3, 4], **options)
        for prompt, seed, result in zip(prompts, (3, 4), drafted, strict=True):
            plain = specdec.generate(target, prompt, seed=seed, **options)
            assert result.tokens == plain.tokens
            assert result.logprobs == plain.logprobs or not target.native
            assert result.stats.acceptance_length > 1.5


def test_t5_answers_as_in_transformers_also_inside_one_program(t5):
    source = t5.info.tokenizer.encode(TEXTS[1])
    result = specdec.generate(t5, TEXTS[1], max_new_tokens=LIMIT)
    assert [0, *result.tokens] == reference_answer(t5.info.folder, source, LIMIT)
    assert specdec.generate(t5, source, max_new_tokens=LIMIT).tokens == result.tokens
    assert type(pickle.loads(pickle.dumps(result)).prompt_tokens) is list

    @jax.jit
    def whole(model, source):
        return specdec.decode(model, [[0]], max_new_tokens=LIMIT, source=source).tokens

    tokens = whole(t5, specdec.Source(np.int32([source]), np.int32([len(source)])))
    assert tokens[0, : len(result.tokens)].tolist() == result.tokens


def test_lookup_copies_from_the_source():
    source = specdec.Source(np.int32([[5, 6, 7, 8, 9, 1, 6, 6]]), np.int32([6]))
    history = History(np.int32([[0, 4, 6, 0]]), np.int32([3]), source)
    context = specdec.Context(history, None, None, None, None, None, None)
    proposal, _ = jax.jit(drafters.Lookup(length=3).propose)(None, context)
    assert (proposal.tokens.tolist(), proposal.count.tolist()) == ([[7, 8, 9]], [3])


def test_whisper_takes_or_detects_the_language_as_transformers_does(whisper):
    samples = CLIPS[0].data
    for options in ({}, {"language": "en"}, {"language": "de", "task": "translate"}):
        result = specdec.generate(whisper, Audio(samples, 16_000, **options), max_new_tokens=LIMIT)
        expected = reference_answer(whisper.info.folder, samples, LIMIT, **options)
        assert (result.prompt_tokens, result.tokens) == (expected[:4], expected[4:])


def test_long_audio_is_cut_into_windows_and_a_silent_one_has_no_text(whisper, tmp_path, capsys):
    parts = [encoders.sound(5500), np.zeros(2 * WINDOW - 2800), encoders.sound(3000, seed=1)]
    soundfile.write(path := tmp_path / "long.wav", np.concatenate(parts), 16_000, "FLOAT")
    options = dict(max_new_tokens=LIMIT, batch_size=1)
    whole, silent = specdec.generate(whisper, [path, (parts[1][:99], 16_000)], **options)
    assert (silent.text, silent.tokens, silent.finish_reason) == ("", [END], "eos")
    first = specdec.generate(whisper, (parts[0], 16_000), **options)
    assert whole.tokens[: LIMIT + 1] == [*first.tokens, END]
    assert len(whole.tokens) == len(whole.logprobs) == whole.stats.rounds == 2 * LIMIT + 1
    assert whole.text.startswith(first.text) and whole.finish_reason == "length"

    pieces = list(specdec.stream(whisper, str(path), max_new_tokens=LIMIT))
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [piece.result.tokens for piece in pieces if piece.result] == [whole.tokens]
    with specdec.Engine(whisper, batch_size=2) as engine:
        engine.warm_up()
        requests = [engine.submit(each, max_new_tokens=LIMIT) for each in (path, CLIPS[0], path)]
        assert requests[0].result() == dataclasses.replace(whole, seed=requests[0].seed)
        assert "".join(piece.text for piece in requests[2]) == whole.text
    flags = f"--target={whisper.info.folder}", f"--audio={path}", f"--max_new_tokens={LIMIT}"
    main(["generate", "--method=plain", "--json", *flags])
    assert json.loads(capsys.readouterr().out)["tokens"] == whole.tokens
    with pytest.raises(SpecdecError, match=r"lasts 1\.2 s, and .* at most one window"):
        analysis.benchmark(whisper, {}, [path])


def test_an_engine_does_not_take_one_source_for_another(t5):
    expected = [specdec.generate(t5, text, max_new_tokens=LIMIT).tokens for text in TEXTS]
    assert expected[0] != expected[1]
    assert specdec.generate(t5, [5] * 300, max_new_tokens=1).tokens  # Beyond the least capacity.
    with specdec.Engine(t5, batch_size=1, capacity=256) as engine:
        requests = [engine.submit(text, max_new_tokens=LIMIT) for text in TEXTS]
        assert [request.result().tokens for request in requests] == expected


def test_estimate_and_benchmark_read_the_source(whisper):
    """A draft that did not get the audio would not agree with its own copy."""
    assert analysis.estimate(whisper, whisper, CLIPS, max_new_tokens=LIMIT).acceptance == 1
    methods = {"copy": drafters.DraftModel(whisper, 3)}
    found = analysis.benchmark(whisper, methods, CLIPS, max_new_tokens=LIMIT).overall["copy"]
    assert (found.acceptance, found.matched) == (1, 2)


def test_what_cannot_work_is_refused_by_name(t5, whisper, target, tmp_path):
    edit_json(tmp_path / "config.json", model_type="t5", architectures=["T5EncoderModel"])
    mute = specdec.load(
        shutil.copytree(
            whisper.info.folder, tmp_path / "mute", ignore=lambda *_: ["tokenizer.json"]
        )
    )
    refusals = {
        "Training does not work with an encoder": lambda: specdec.training.NextToken(t5),
        "Early exit.* does not work": lambda: specdec.early_exit.View.every_other(t5),
        "Self-speculative decoding does not": lambda: specdec.early_exit.SelfDraft(t5),
        "Translating .* does not work": lambda: drafters.translate(t5, whisper),
        "has an encoder, and the target": lambda: drafters.DraftModel(t5).check(target),
        "not a whole encoder-decoder": lambda: specdec.load(tmp_path),
        "no source for it": lambda: specdec.decode(t5, [[0]], max_new_tokens=2),
        r"has 3,000 tokens, but .* fewer than 2,048": lambda: specdec.generate(t5, [5] * 3000),
        "Scoring text does not work": lambda: specdec.score(t5, "a", "b"),
        "A mesh does not work": lambda: specdec.load(t5.info.folder, mesh="data=1"),
        "is empty": lambda: specdec.generate(t5, ""),
        "is audio or a path, but": lambda: specdec.generate(t5, CLIPS[0]),
        "has no tokenizer.json": lambda: specdec.generate(mute, CLIPS[0]),
        "for a chat template": lambda: specdec.generate(whisper, CLIPS[0], chat_options={"a": 1}),
        "must be audio": lambda: specdec.generate(whisper, [1, 2]),
        "Cannot open the audio file 'Hello'": lambda: specdec.generate(whisper, "Hello"),
        "language must be": lambda: specdec.generate(whisper, Audio(np.ones(9), 8000, "xx")),
    }
    for message, call in refusals.items():
        with pytest.raises(SpecdecError, match=message):
            call()


@pytest.mark.hub
def test_the_real_flan_t5_gives_the_tokens_of_transformers():
    name, text = "google/flan-t5-small", "translate English to German: The ferry ran all week."
    model = specdec.load(name)
    result = specdec.generate(model, text, max_new_tokens=LIMIT)
    assert [0, *result.tokens] == reference_answer(name, model.info.tokenizer.encode(text), LIMIT)
    assert "Woche" in result.text


@pytest.mark.hub
def test_the_real_whisper_gives_the_tokens_of_transformers(tmp_path):
    """It hears speech where espeak-ng is installed, and a tone elsewhere."""
    name, path = "openai/whisper-tiny", tmp_path / "speech.wav"
    if speaker := shutil.which("espeak-ng"):
        text = "Thank you very much. I hope that you have a good day."
        subprocess.run([speaker, "-v", "en-us", "-s", "150", "-w", path, text], check=True)
    else:
        soundfile.write(path, encoders.sound(30_000), 22_050)
    result = specdec.generate(specdec.load(name), path, max_new_tokens=LIMIT)
    expected = reference_answer(name, Audio(path).samples(16_000), LIMIT)
    assert result.prompt_tokens + result.tokens == expected
    assert not speaker or "very much" in result.text
