"""`check_model` passes a sound model, and names each fault that is put into it."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import specdec
from specdec import Scores, SpecdecError, ops, pytree
from specdec.ops.rows import pick, write_rows
from specdec.testing import TableModel, check_model

VOCAB, CONTEXT = 7, 40
FAULTS = {
    "sees ahead": "not causal",
    "mixes rows": "other rows",
    "forgets the text": "cache is wrong: token by token",
    "shares a length": "own pace",
    "keeps rejected tokens": "rollback is wrong",
    "ignores start": "Several passes",
    "sees siblings": "Trees",
    "ignores the path": "Trees",
    "overflows": "NaN",
}


@pytree
class Summing(specdec.Model):
    """Logits from a sum over the text so far. Faults are data, so all share one compilation."""

    table: np.ndarray
    faults: dict
    vocab_size = VOCAB
    max_context = CONTEXT

    @classmethod
    def having(cls, fault=None):
        table = np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype(np.float32)
        return cls(table, {name: name == fault for name in FAULTS})

    def unless(self, fault, sound, faulty):
        return jnp.where(self.faults[fault], faulty, sound)

    def init_cache(self, batch, capacity, slots):
        return jnp.zeros((batch, VOCAB)), jnp.zeros((batch, slots, VOCAB)), jnp.zeros(batch, int)

    def extend(self, cache, nodes, taps=()):
        total, slots, _ = cache
        own = nodes.start[:, None] + jnp.arange(nodes.tokens.shape[1])
        start = self.unless("ignores start", nodes.start, 0)
        slots = write_rows(slots, start, self.table[nodes.tokens], nodes.count)
        index = jnp.arange(nodes.parents.shape[1])
        seen = pick(ops.lineage_of(nodes.parents), own)
        seen = self.unless("sees siblings", seen, index <= own[..., None])
        seen = self.unless("sees ahead", seen, index <= own[..., None] + 1)
        sums = self.unless("forgets the text", total, 0)[:, None] + seen @ slots[:, : len(index)]
        logits = jnp.sin(self.unless("mixes rows", sums, sums - sums.mean(0)))
        beyond = jnp.where(nodes.positions[..., None] < CONTEXT, logits, jnp.nan)
        return Scores(self.unless("overflows", logits, beyond)), (total, slots, start + nodes.count)

    def commit(self, cache, count, path=None):
        total, slots, used = cache
        count = self.unless("shares a length", count, count.min())
        count = self.unless("keeps rejected tokens", count, used)
        kept = slots
        if path is not None:
            kept = self.unless("ignores the path", pick(slots, path), slots[:, : path.shape[1]])
        accepted = jnp.arange(kept.shape[1]) < count[:, None]
        return total + (kept * accepted[..., None]).sum(1), slots, used


def test_sound_models_pass(target):
    check_model(Summing.having())
    check_model(target)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named(fault):
    with pytest.raises(AssertionError, match=FAULTS[fault]):
        check_model(Summing.having(fault))


def test_a_function_without_a_mask_is_not_causal():
    def unmasked(table, tokens):
        return table[tokens] + table[tokens].mean(1, keepdims=True)

    with pytest.raises(AssertionError, match="not causal"):
        check_model(specdec.wrap_function(unmasked, Summing.having().table, max_context=CONTEXT))


def test_a_reference_must_agree():
    model = Summing.having()
    with pytest.raises(AssertionError, match="not the reference's"):
        check_model(model, dataclasses.replace(model, table=1.01 * model.table))


def test_a_cache_must_keep_its_shape():
    @pytree
    class Growing(TableModel):
        def commit(self, cache, count, path=None):
            return count

    with pytest.raises(AssertionError, match="commit changed the cache's shapes"):
        check_model(Growing(jnp.eye(VOCAB)[None]))


def test_bad_arguments_are_refused():
    with pytest.raises(SpecdecError, match="wrap_function"):
        check_model(lambda params, tokens: tokens)
    with pytest.raises(SpecdecError, match="32 tokens and the model 7"):
        check_model(Summing.having(), TableModel.repetitive())
