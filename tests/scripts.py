"""Drafters that follow a script. The script is data, so every scenario shares one compilation."""

import jax.numpy as jnp
import numpy as np

import specdec
from specdec import Proposal, pytree, static

ROWS, CONTEXT, VOCAB = 4, 64, 32


def run(target, prompts, **options):
    """`generate` at the one batch size that the tests compile."""
    options = {"batch_size": ROWS, "max_new_tokens": 20, "seed": 0} | options
    return specdec.generate(target, prompts, **options)


def texts_of(results):
    texts = np.zeros((ROWS, CONTEXT + 16), np.int32)
    for row, result in enumerate(results if isinstance(results, list) else [results]):
        text = result.prompt_tokens + result.tokens
        texts[row, : len(text)] = text
    return texts


@pytree
class Oracle(specdec.Drafter):
    """Proposes the known text plus `errors`, as a chain of `counts` tokens a row."""

    texts: np.ndarray
    errors: np.ndarray
    counts: np.ndarray
    size: int = static(default=8)
    branches = False

    @classmethod
    def of(cls, results, length=4, wrong=()):
        errors = np.isin(np.arange(8), wrong).astype(np.int32)
        return cls(texts_of(results), errors, np.zeros(ROWS, np.int32) + np.int32(length))

    @property
    def slots(self):
        return self.size

    def propose(self, state, context):
        places = context.history.length[:, None] + jnp.arange(self.size)
        tokens = (jnp.take_along_axis(self.texts, places, 1) + self.errors) % VOCAB
        live = jnp.arange(self.size) < self.counts[:, None]
        return Proposal.chain(jnp.where(live, tokens, -1), self.counts), state


@pytree
class Trees(specdec.Drafter):
    """Proposes the tree that the script holds for the current length, around the known text."""

    texts: np.ndarray
    parents: np.ndarray
    depths: np.ndarray
    errors: np.ndarray
    score_only: np.ndarray
    counts: np.ndarray
    slots = 9
    depth = 6

    @classmethod
    def random(cls, results, rng, error_rate):
        shape = (CONTEXT + 1, cls.slots)
        parents = np.maximum(np.arange(cls.slots) - rng.geometric(0.6, shape), -1)
        errors = (rng.random(shape) < error_rate) * rng.integers(1, VOCAB, shape)
        counts = rng.integers(0, cls.slots + 1, CONTEXT + 1)
        return cls.of(results, parents, errors, rng.random(shape) < 0.1, counts)

    @classmethod
    def of(cls, results, parents, errors, score_only, counts):
        shape = (CONTEXT + 1, cls.slots)
        parents, errors = (np.broadcast_to(x, shape).astype(np.int32) for x in (parents, errors))
        depths = np.zeros(shape, np.int32)
        for slot in range(cls.slots):
            above = depths[np.arange(shape[0]), parents[:, slot]]
            depths[:, slot] = np.where(parents[:, slot] < 0, 0, above + 1)
        counts = np.broadcast_to(counts, shape[:1]).astype(np.int32)
        score_only = np.broadcast_to(score_only, shape).astype(bool)
        return cls(texts_of(results), parents, depths, errors, score_only, counts)

    def propose(self, state, context):
        at = context.history.length
        right = jnp.take_along_axis(self.texts, at[:, None] + self.depths[at], 1)
        tokens = (right + self.errors[at]) % VOCAB
        proposal = Proposal(
            tokens, self.parents[at], self.counts[at], score_only=self.score_only[at]
        )
        return proposal, state


def random_sampling(rng):
    return specdec.Sampling(
        temperature=rng.choice([0, 0.3, 1, 2.5]),
        top_k=rng.choice([0, 1, 5, 100]),
        top_p=rng.choice([1, 0.9, 0.3]),
        min_p=rng.choice([0, 0.1]),
        repetition_penalty=rng.choice([1, 1.5]),
    )


def random_prompts(rng, rows=ROWS):
    return [rng.integers(0, VOCAB, rng.integers(1, 40)).tolist() for _ in range(rows)]


def assert_same(results, plain, native=True):
    """Equal tokens and endings. On the native kernels, equal logprobs too."""
    for own, other in zip(results, plain, strict=True):
        assert (own.tokens, own.finish_reason) == (other.tokens, other.finish_reason)
        tolerance = 0 if native and specdec.ops.native_available() else 1e-4
        np.testing.assert_allclose(own.logprobs, other.logprobs, atol=tolerance, rtol=0)
