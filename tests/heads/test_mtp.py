"""Qwen3.5's `mtp.*`, against the layer that transformers builds for it."""

import numpy as np
import pytest
import torch

import specdec
from specdec import SpecdecError, drafters
from specdec.checkpoints.heads.mtp import has_builtin_head
from tests.checkpoints import write_checkpoint
from tests.heads import tiny
from tests.heads.references import Mtp, assert_rounds_match, fit, greedy_texts
from tests.heads.tiny import CHAIN, STEPS, TEXT, answers

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe_text"])
def test_mtp_logits_are_the_references(family, tmp_path):
    reference, text = Mtp(write_checkpoint(tmp_path, family)), TEXT.tolist()
    reference.save()
    target, size = specdec.load(tmp_path), len(text) - STEPS + 1
    assert has_builtin_head(target)
    head = drafters.load(tmp_path, target, quantize=None).heads
    with torch.no_grad():
        wanted, _ = reference.chain(text[:size], [*text[size:], 0])
    np.testing.assert_allclose(tiny.chain_logits(head, target, TEXT), wanted, atol=2e-4)


def test_an_mtp_chain_needs_the_references_rounds(tmp_path):
    reference = Mtp(write_checkpoint(tmp_path, "qwen3_5_text", mtp_num_hidden_layers=1))
    target = specdec.load(tmp_path)
    assert not has_builtin_head(target)
    with pytest.raises(SpecdecError, match=r"has no mtp\.\* tensors"):
        drafters.load(tmp_path, target)
    texts = np.array(greedy_texts(target))
    before, labels = reference.states(texts[:, :-2]), torch.tensor(texts[:, 2:])

    def loss():
        logits = reference.target.lm_head(reference.features(before, texts[:, 1:-1]))
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels)

    fit(reference.layer, loss)
    reference.save()
    drafter = drafters.load(tmp_path, target, **CHAIN)
    rounds = assert_rounds_match(target, drafter, texts.tolist(), lambda x: reference.chain(x)[1])
    shifted = answers(target, drafters.load(tmp_path, target, taps=(1,), **CHAIN))
    assert sum(result.stats.rounds for result in shifted) > rounds
