"""What each drafter would propose at every position of the target's own text."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specdec.contracts import Context, History, Model, Noise, Sampling
from specdec.decoding.scoring import summarize_logits
from specdec.drafters import DraftTree, Lookup
from specdec.drafters.common.acceptance import acceptance_probs
from specdec.drafters.common.vocabulary import fitted
from specdec.prompting import inputs, sources
from specdec.results import Result

LONGEST_DRAFT = 15
_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Choices:
    """A draft model's best tokens for each position, with their estimated acceptance probabilities.

    The lists end where the model's context does.
    """

    tokens: list[list[int]]
    probabilities: list[list[float]]


@dataclasses.dataclass(frozen=True)
class Trace:
    """One answer, with the tokens of each draft model and, in `copies`, those of `Lookup`."""

    tokens: list[int]
    budget: int
    drafts: Mapping[Any, Choices]
    copies: list[list[int]]


def record(
    target: Model, drafts: Mapping[Any, Model], answer: Result, sampling: Sampling, budget: int
) -> Trace:
    """Feeds the answer to each draft, under the noise that it was sampled with."""
    text, first = sources.continued(answer.prompt_tokens, answer.tokens), len(answer.prompt_tokens)
    capacity = inputs.bucket(target, max(len(text), sources.text_length(text)))
    history = inputs.stacked([text], capacity)
    noise = Noise.from_seeds(jnp.array([divmod(answer.seed, 2**32)], jnp.uint32))
    drafted = {}
    for key, draft in drafts.items():
        stop = min(len(text), draft.max_context + 1)
        found = jax.device_get(
            _follow(fitted(draft, target), sampling, history, noise, first, stop)
        )
        drafted[key] = Choices(*(values[: max(stop - first, 0)].tolist() for values in found))
    copies: list[list[int]] = []
    for start in range(first, len(text), _BLOCK):
        tokens, counts = jax.device_get(_copies(history, start))
        copies += [row[:count].tolist() for row, count in zip(tokens, counts, strict=True)]
    return Trace(answer.tokens, budget, drafted, copies[: len(answer.tokens)])


@jax.jit
def _follow(
    model: Model, sampling: Sampling, history: History, noise: Noise, first: int, stop: int
) -> tuple[Array, ...]:
    """The best tokens and their acceptance probabilities, from position `first` to `stop`."""
    choices = min(DraftTree.branching, model.vocab_size)

    def best(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, position = inputs
        before = History(history.tokens, position[None])
        penalized = sampling.penalized(logits[None], before, history.tokens[:, :0])
        perturbed = sampling.perturbed(penalized, noise, position[None])
        probabilities, tokens = lax.top_k(acceptance_probs(perturbed, sampling)[0], choices)
        return tokens, probabilities

    capacity = history.tokens.shape[1]
    return summarize_logits(
        model, history, first, stop, lambda *block: lax.map(best, block), capacity
    )


@jax.jit
def _copies(text: History, start: int) -> tuple[Array, Array]:
    """Lookup's proposals at a block of positions, each as a row of its own."""
    history = jax.tree.map(lambda row: jnp.repeat(row, _BLOCK, 0), text)
    history = dataclasses.replace(history, length=start + jnp.arange(_BLOCK))
    unread: Any = None
    context = Context(history, history.length, history.length, unread, unread, unread, unread)
    proposal, _ = Lookup(length=LONGEST_DRAFT).propose(None, context)
    return proposal.tokens, proposal.count


def agreement_rate(traces: Sequence[Trace], draft: Any) -> float:
    """The share of positions at which that draft's first choice is right."""
    right = sum(
        token == choices[0]
        for trace in traces
        for token, choices in zip(trace.tokens, trace.drafts[draft].tokens, strict=False)
    )
    return right / sum(len(trace.tokens) for trace in traces)


def prefix_length(draft: Sequence[int], truth: Sequence[int]) -> int:
    """How many leading tokens agree."""
    for count, (a, b) in enumerate(zip(draft, truth, strict=False)):
        if a != b:
            return count
    return min(len(draft), len(truth))
