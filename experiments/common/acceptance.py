"""Acceptance probabilities, computed from whole distributions without a speculative run.

`p` is the target's distribution and `q` the draft's, with a row for each position.
"""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import sparse

from specdec.contracts import History, Model, Sampling
from specdec.decoding.scoring import summarize_logits
from specdec.results import Result
from specdec.runtime.scoring import as_history

_SIZE_STEP = 32

Rows = Float[np.ndarray, "T V"]


def distributions(model: Model, answer: Result, sampling: Sampling) -> Rows:
    """What the model would have drawn each token of the answer from, but for a penalty."""
    text, count = answer.prompt_tokens + answer.tokens, len(answer.tokens)
    size = count + -count % _SIZE_STEP
    logits = _logits(model, as_history(model, text), len(answer.prompt_tokens), len(text), size)
    return probabilities(logits, sampling)[:count]


def probabilities(logits: Array | np.ndarray, sampling: Sampling) -> Rows:
    return np.exp(jax.jit(Sampling.log_probs)(sampling, logits), dtype=np.float64)


@jax.jit(static_argnames="size")
def _logits(model: Model, text: History, first: int, stop: int, size: int) -> Float[Array, "T V"]:
    return summarize_logits(model, text, first, stop, lambda logits, _: logits, size)


class NGrams:
    """The unigram and the bigram model of some texts, as logits for each token of an answer."""

    def __init__(self, texts: Iterable[Sequence[int]], vocab_size: int) -> None:
        before, after = np.concatenate([np.array([ids[:-1], ids[1:]], int) for ids in texts], 1)
        self._pairs = sparse.csr_array((np.ones(len(after)), (before, after)), (vocab_size,) * 2)
        counts = np.bincount(after, minlength=vocab_size) + 1 / vocab_size
        self._singles = counts / counts.sum()

    def unigram(self, answer: Result) -> Rows:
        return np.log(np.tile(self._singles, (len(answer.tokens), 1)))

    def bigram(self, answer: Result) -> Rows:
        """After an unseen token, it falls back on the unigram."""
        before = [answer.prompt_tokens[-1], *answer.tokens[:-1]]
        return np.log(self._pairs[before].toarray() + self._singles)


def by_rejection(p: Rows, q: Rows, lenience: float = 1.0) -> Float[np.ndarray, " T"]:
    return np.minimum(p / lenience, q).sum(1)


def by_greedy_draft(p: Rows, q: Rows) -> Float[np.ndarray, " T"]:
    return p[np.arange(len(p)), q.argmax(1)]


def by_shared_noise(p: Rows, q: Rows) -> Float[np.ndarray, " T"]:
    """Both draw token `i` with the probability `1 / sum_j max(p_j / p_i, q_j / q_i)`."""
    order = _by_ratio(p, q)
    p, q = np.take_along_axis(p, order, 1), np.take_along_axis(q, order, 1)
    # In this order, the first term is the larger up to `i`, and the second after it.
    spread = q * p.cumsum(1) + p * (q[:, ::-1].cumsum(1)[:, ::-1] - q)
    return np.divide(p * q, spread, out=np.zeros_like(p), where=spread > 0).sum(1)


def ranks(p: Rows, q: Rows, tokens: Sequence[int], seed: int) -> Float[np.ndarray, " T"]:
    """Numbers that are independent and uniform on (0, 1) if the tokens were drawn from `p`.

    They count from the tokens that the draft favours least, so a lean towards it raises them.
    """
    order = _by_ratio(p, q)
    places = (order == np.array(tokens)[:, None]).argmax(1)
    rows, shares = np.arange(len(p)), np.random.default_rng(seed).random(len(p))
    return np.take_along_axis(p, order, 1).cumsum(1)[rows, places] - shares * p[rows, tokens]


def _by_ratio(p: Rows, q: Rows) -> Int[np.ndarray, "T V"]:
    return np.divide(q, p, out=np.full_like(p, np.inf), where=p > 0).argsort(1)
