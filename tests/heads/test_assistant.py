"""Gemma 4's assistants, against transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import specdec
from specdec import SpecdecError, drafters
from specdec.contracts import Nodes
from specdec.testing import check_taps
from tests.checkpoints import edit_json
from tests.heads.references import Assistant, assert_rounds_match, fit, greedy_texts
from tests.heads.tiny import CHAIN, PROMPTS, TEXT, answers
from tests.models.passes import text_nodes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("family", "native"), [("gemma4", None), ("gemma4_unified", False)])
def test_an_assistants_logits_are_the_references(family, native, tmp_path):
    clusters = dict(use_ordered_embeddings=True, num_centroids=101, centroid_intermediate_top_k=9)
    reference = Assistant(tmp_path, family, **clusters)
    reference.model.masked_embedding.token_ordering.copy_(torch.randperm(101))
    reference.model.save_pretrained(reference.folder)
    target = specdec.load(tmp_path / "target", native=native)
    head, siblings = drafters.load(reference.folder, target, quantize=None).heads, [3, 9]

    @jax.jit
    def step(head, target):
        nodes = text_nodes(TEXT[None])
        scores, cache = target.extend(target.init_cache(1, 20, len(TEXT)), nodes, head.taps)
        cache = target.commit(cache, nodes.count)
        before = head.target_features(target, scores.taps[0][:, -1:]).repeat(2, 1)
        return head.step(
            target, cache, before, Nodes.chain(jnp.array([siblings]), *[nodes.count] * 2)
        )

    logits, features = step(head, target)
    with torch.no_grad():
        for i, token in enumerate(siblings):
            wanted = reference.step(*reference.read(TEXT[None]), [token])
            np.testing.assert_allclose(logits[0, i], wanted[0][0], atol=2e-4)
            np.testing.assert_allclose(features[0, i], wanted[1][0, 0], atol=2e-4)

    with pytest.raises(SpecdecError, match="is a Gemma 4 assistant, not a model"):
        specdec.load(reference.folder)
    edit_json(tmp_path / "target" / "config.json", sliding_window=6)
    with pytest.raises(SpecdecError, match=r"reads a KV cache .*\(2, 10, 8\)"):
        drafters.load(reference.folder, specdec.load(tmp_path / "target"))


def test_an_assistants_chain_needs_the_references_rounds(tmp_path):
    reference = Assistant(tmp_path)
    target = specdec.load(tmp_path / "target")
    texts = np.array(greedy_texts(target))
    contexts = {size: reference.read(texts[:, :size]) for size in range(4, texts.shape[1] - 1)}

    def loss():
        logits = [reference.step(*contexts[size], texts[:, size])[0] for size in contexts]
        return torch.nn.functional.cross_entropy(torch.stack(logits, 2), torch.tensor(texts[:, 5:]))

    fit(reference.model, loss)
    reference.model.save_pretrained(reference.folder)
    drafter = drafters.load(reference.folder, target, **CHAIN)
    rounds = assert_rounds_match(target, drafter, texts.tolist(), reference.draft)
    shifted = answers(target, drafters.load(reference.folder, target, taps=(1,), **CHAIN))
    assert sum(result.stats.rounds for result in shifted) > rounds
    tree, model = (
        drafters.load(reference.folder, target),
        specdec.load(target.info.name, native=False),
    )
    check_taps(tree, target, model, PROMPTS)
