"""Training, trained heads and early exit work on any layers, since there is one stack."""

import dataclasses

import jax
import numpy as np
import pytest

import specdec
from specdec import SpecdecError, drafters, training
from specdec.early_exit import Calm, EarlyExit, SelfDraft, View
from specdec.models import MambaConfig, TransformerConfig, random_transformer
from specdec.models.feed_forward import Experts
from specdec.testing import check_model
from tests.checkpoints import reference_logits, write_checkpoint
from tests.models.passes import full_pass

SIZES = dict(vocab_size=32, max_context=64)
JAMBA = MambaConfig(**SIZES, attention_layers=(1,), has_mlp=True, state_size=4, inner_width=32)
_PLAIN = TransformerConfig(**SIZES, windows=(3,), attention_cap=2.0, head_norms=True).layer(0)
_MIXTURE = dataclasses.replace(_PLAIN, feed_forward=Experts(_PLAIN.feed_forward, 3, 2))
MIXED = TransformerConfig(**SIZES, stack=(JAMBA.layer(0), _MIXTURE))
OPTIONS = dict(sampling=specdec.Sampling(0.7), seed=0, max_new_tokens=24)
PROMPT = [5, 17, 30, 3, 9]


def test_training_scores_every_branch_as_decoding_does():
    model, row = random_transformer(MIXED, native=False), training.Row(12, 12)
    texts = [[*PROMPT, 1, 2, 3], [*PROMPT, 4, 2, 8]]
    paths = [row.add(text) for text in texts]
    score = jax.jit(lambda model, batch: model.logits(batch.states(model)[-1]))
    logits = np.asarray(score(model, training.Batch.of([row], {})))[0]
    np.testing.assert_allclose(
        logits[np.array(paths)], full_pass(model, np.array(texts)), atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("lora", [0, 2])
def test_a_hybrid_is_tuned_and_saved_for_transformers(tmp_path, lora):
    base = write_checkpoint(tmp_path / "base", "jamba")
    objective = training.NextToken(specdec.load(base, native=False), lora=lora)
    settings = training.Settings(steps=12, rows=1, length=12, learning_rate=1e-2)
    out = training.train(objective, [training.Example(PROMPT, [7, 8])], tmp_path / "out", settings)
    losses = [record["loss"] for record in training.read_metrics(out)]
    assert losses[-1] < losses[0] / 2
    tuned = full_pass(specdec.load(out), np.array([[*PROMPT, 7]]))
    saved_loss = -jax.nn.log_softmax(tuned)[0, [-2, -1], [7, 8]].mean()
    assert saved_loss == pytest.approx(losses[-1], rel=0.05)
    np.testing.assert_allclose(tuned, reference_logits(out, [[*PROMPT, 7]]), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Medusa", "Eagle"])
def test_heads_draft_for_a_recurrent_target(tmp_path, kind):
    base = write_checkpoint(tmp_path / "base", "mamba")
    target, greedy = specdec.load(base), dict(max_new_tokens=24, eos_ids=())
    plain = specdec.generate(target, PROMPT, **greedy)
    objective = getattr(training, kind)(specdec.load(base, native=False))
    settings = training.Settings(steps=80, rows=1, length=32, learning_rate=1e-2)
    out = training.train(
        objective, [training.Example(PROMPT, plain.tokens)], tmp_path / "out", settings
    )
    result = specdec.generate(
        target, PROMPT, drafter=getattr(drafters, kind)(specdec.load(out)), **greedy
    )
    assert result.tokens == plain.tokens
    assert result.stats.tokens_per_round > 2


@pytest.mark.slow
def test_a_recurrent_model_drafts_for_itself_and_exits_early():
    model = random_transformer(dataclasses.replace(JAMBA, layers=3))
    view = View(model, ["2.mlp"])
    result = specdec.generate(model, PROMPT, drafter=SelfDraft(view), **OPTIONS)
    assert result.tokens == specdec.generate(model, PROMPT, **OPTIONS).tokens
    assert 0 < result.stats.accepted < result.stats.drafted
    check_model(View.first(model, 2), length=24)
    check_model(EarlyExit(model, Calm(0.3), queue=0), length=24)
    with pytest.raises(SpecdecError, match="queue=0"):
        EarlyExit(model, Calm(0.3))
