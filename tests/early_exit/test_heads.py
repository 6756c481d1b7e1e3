import json

import jax
import numpy as np
import pytest

import specdec
from specdec import SpecdecError, training
from specdec.analysis import exits
from specdec.analysis.probes import Probe
from specdec.checkpoints.export import export
from specdec.cli.main import main
from specdec.early_exit import Calm, EarlyExit, View
from specdec.models import random_transformer
from specdec.training import Batch, Row
from tests.checkpoints import edit_json, write_tokenizer
from tests.early_exit import tiny
from tests.early_exit.tiny import CONFIG, DRAFT, EXITS, MODEL
from tests.models.passes import full_pass
from tests.training.tiny import log_softmax
from tests.training.tiny import model as one_layer

PLAIN = random_transformer(CONFIG, native=False)
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    options = dict(draft=DRAFT, max_new_tokens=16, batch_size=4)
    first = training.record(MODEL, tiny.PROMPTS, folder, EXITS, **options)
    with pytest.raises(SpecdecError, match="another run"):
        training.record(MODEL, tiny.PROMPTS[::-1], folder, EXITS, **options)
    return first


@pytest.fixture(scope="module")
def answers(recording):
    parts = enumerate(tiny.PROMPTS)
    return [
        training.Example(p, recording.tokens[recording.answers == i].tolist()) for i, p in parts
    ]


def batch_of(objective, examples):
    row = Row(96, 64)
    for example in examples:
        objective.lay_out(row, example, None)
    return Batch.of([row], objective.terms)


@jax.jit
def losses(objectives, params, batches):
    return [o.loss(p, b, KEY) for o, p, b in zip(objectives, params, batches, strict=True)]


def test_losses_match_their_definitions_with_and_without_a_recording(recording, answers):
    draft = random_transformer(DRAFT.config, native=False)
    live = [
        training.ExitClassifier(PLAIN, EXITS, lens=True),
        training.ExitProbe(PLAIN, EXITS, draft),
        training.Ponder(PLAIN, EXITS, prior=0.2, beta=0.5),
        training.LayerSkip(PLAIN, dropout=0),
    ]
    recorded = [
        training.ExitClassifier(MODEL, lens=True, recording=recording),
        training.ExitProbe(MODEL, recording=recording),
        training.Ponder(MODEL, prior=0.2, beta=0.5, recording=recording),
    ]
    batches = [batch_of(o, answers) for o in live]
    batches += [batch_of(o, recording.examples()) for o in recorded]
    objectives = live + recorded
    found = losses([o.frozen() for o in objectives], [o.init(0) for o in objectives], batches)

    lens = Probe(MODEL, answers).lens()
    surprise = np.log([lens[layer].perplexity for layer in range(5)])
    halting, prior = np.array([0.5, 0.25, 0.25]), np.array([0.2, 0.16, 0.64])
    sure, right = recording.confidence.clip(1e-4, 1 - 1e-4), recording.proposed == recording.tokens
    expected = [
        np.log(2) + (lens[1].kl + lens[2].kl) / 2,
        -np.log(np.where(right, sure, 1 - sure)).mean(),
        halting @ (surprise[[1, 2, 4]] + 0.5 * np.log(halting / prior)),
        np.average(surprise, weights=np.arange(5) ** 2),
    ]
    np.testing.assert_allclose([x["loss"] for x in found], expected + expected[:3], rtol=2e-3)
    assert found[0]["accuracy"] == pytest.approx(1 - (lens[1].agreement + lens[2].agreement) / 2)


def test_a_tuned_lens_beats_the_logit_lens_and_is_refused_by_another_model(
    recording, answers, tmp_path
):
    settings = training.Settings(steps=30, rows=1, length=64, learning_rate=1e-2)
    objective = training.TunedLens(MODEL, recording=recording)
    heads = specdec.load(training.train(objective, recording.examples(), tmp_path, settings))
    probe = Probe(MODEL, answers)
    plain, tuned = probe.lens(), probe.lens(heads)
    assert all(tuned[layer].kl < plain[layer].kl / 2 for layer in EXITS)

    text = np.array([[*answers[0].prompt, *answers[0].answer]])
    probs = np.exp(log_softmax(full_pass(View.first(MODEL, 2, heads), text)[0, 4:-1]))
    found = exits.confidences(MODEL, recording, 2, heads)[:16]
    np.testing.assert_allclose(found, probs[range(16), recording.proposed[:16]], atol=5e-3)

    other = random_transformer(CONFIG, 1)
    with pytest.raises(SpecdecError, match="trained for random-0"):
        EarlyExit(other, Calm(), heads=heads)
    with pytest.raises(SpecdecError, match="recording is not of random-1"):
        training.TunedLens(other, recording=recording)
    edit_json(tmp_path / "specdec.json", version=2)
    with pytest.raises(SpecdecError, match="format 2"):
        specdec.load(tmp_path)


@pytest.mark.slow
def test_the_commands_train_a_probe_and_say_that_it_is_lossy(tmp_path, capsys):
    (model := tmp_path / "model").mkdir()
    export(one_layer(vocab_size=101), model)
    write_tokenizer(model)
    (tmp_path / "data.csv").write_text("prompt,answer\nab,cd\nef,gh\n")
    config = {"model": str(model), "data": str(tmp_path / "data.csv"), "objective": "exit_probe"}
    config |= {
        "options": {"layers": [0], "draft": str(model)},
        "trainer": {"steps": 1, "length": 16},
    }
    (tmp_path / "run.json").write_text(json.dumps(config))
    assert main(["train", f"--config={tmp_path}/run.json", f"--out={tmp_path}/heads"]) == 0
    flags = f"--target={model} --draft={model} --method=confirm --exit_policy=probe --prompt=a"
    flags += f" --heads={tmp_path}/heads --exit_threshold=0 --max_new_tokens=4 --json"
    assert main(["generate", *flags.split()]) == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert not result["exact"] and result["stats"]["drafter"]["mean_exit_layer"] == 0
    assert "LOSSY EarlyExit(" in err
