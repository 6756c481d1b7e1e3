"""What each layer of a model knows, and what is lost without it. See docs/early-exit.md."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specdec.contracts import Model, Nodes
from specdec.contracts.model import for_texts
from specdec.early_exit.heads import ExitHeads, check_heads, through_lens
from specdec.early_exit.parts import SUBLAYERS, check_transformer
from specdec.early_exit.views import checked_skips, kept_sublayers, run_sublayers
from specdec.errors import SpecdecError, check_integer
from specdec.models import Transformer
from specdec.models.heads import unit_scale
from specdec.ops.reductions import at_token
from specdec.results import Result
from specdec.training.examples import Example, check_examples

Skip = tuple[int | str, ...]

_CHUNK = 64


@dataclasses.dataclass(frozen=True)
class Closeness:
    """Of some next-token distributions to the whole model's, as means over the answers' tokens.

    Attributes:
        agreement: The share with the same top token.
        kl: From the whole model's distribution, in nats.
        perplexity: Of the answers' own tokens.
    """

    agreement: float
    kl: float
    perplexity: float


@dataclasses.dataclass(frozen=True)
class Picture:
    """Each layer's top token, and its probability, for each token of one answer."""

    layers: list[int]
    answer: list[str]
    guesses: list[list[str]]
    chances: Float[np.ndarray, "layers tokens"]


class Probe:
    """Runs a model over some texts once, and keeps the hidden states of every layer in memory.

    Args:
        model: A transformer at any precision.
        texts: Results of `generate`, or training examples. Figures cover their answers.
    """

    def __init__(self, model: Transformer, texts: Sequence[Result | Example]) -> None:
        check_transformer(model)
        examples = as_examples(texts, model)
        self.model, self.examples, self.depth = model, examples, model.config.layers
        lengths = np.array([len(e.prompt) + len(e.answer) for e in examples], np.int32)
        tokens = np.zeros((len(examples), lengths.max()), np.int32)
        for row, example in zip(tokens, examples, strict=True):
            row[: len(example.prompt) + len(example.answer)] = [*example.prompt, *example.answer]
        steps, first = np.arange(tokens.shape[1]), np.array([len(e.prompt) for e in examples])
        self._marks = np.nonzero((steps >= first[:, None] - 1) & (steps < lengths[:, None] - 1))
        self._answers = tokens[self._marks[0], self._marks[1] + 1]
        self._nodes = Nodes.chain(jnp.asarray(tokens), jnp.zeros_like(lengths), jnp.array(lengths))
        empty, whole = model.init_cache(len(tokens), 0, tokens.shape[1]), [SUBLAYERS] * self.depth
        empty = for_texts(model, empty, jnp.array(lengths))
        # The cache stays, for layers that share the keys and values of one before a skip.
        self._states, self._cache = run_sublayers(
            model, model.embed(self._nodes), empty, self._nodes, whole
        )
        self._whole = [jax.nn.log_softmax(x) for x in self._logits(self.states(self.depth))]

    def states(self, layer: int) -> Float[np.ndarray, "N H"]:
        """The state before each token of the answers, after that many layers."""
        check_integer("layer", layer, 0, self.depth)
        return np.asarray(self._states[layer])[self._marks]

    def lens(self, heads: ExitHeads | None = None) -> dict[int, Closeness]:
        """By the number of layers: under the logit lens, or under the tuned lens of `heads`."""
        return {i: self._closeness(self._read(i, heads)) for i in self._lens_layers(heads)}

    def picture(self, text: int = 0, heads: ExitHeads | None = None) -> Picture:
        """The lens picture of one of the texts."""
        check_integer("text", text, 0, len(self.examples) - 1)
        layers, own, guesses, chances = self._lens_layers(heads), self._marks[0] == text, [], []
        for layer in layers:
            logits = np.concatenate(list(self._logits(self._read(layer, heads)[own])))[: own.sum()]
            guesses.append(self._spelled(logits.argmax(-1)))
            chances.append(1 / np.exp(logits - logits.max(-1, keepdims=True)).sum(-1))
        return Picture(layers, self._spelled(self._answers[own]), guesses, np.array(chances))

    def without(self, skip: Iterable[int | str]) -> Closeness:
        """How near `early_exit.View(model, skip)` comes."""
        kept = kept_sublayers(checked_skips(skip, self.depth), self.depth)
        first = next((i for i, names in enumerate(kept) if names != SUBLAYERS), self.depth)
        hidden = self._states[first]
        states, _ = run_sublayers(self.model, hidden, self._cache, self._nodes, kept, first)
        return self._closeness(np.asarray(states[-1])[self._marks])

    def damage(self, *, sublayers: bool = False) -> dict[int | str, Closeness]:
        """How near the model comes without each single layer, or each half of one."""
        halves = [f"{i}.{name}" for i in range(self.depth) for name in SUBLAYERS]
        parts: Sequence[int | str] = halves if sublayers else range(self.depth)
        return {part: self.without([part]) for part in parts}

    def search(
        self, count: int, damage: dict[int | str, Closeness] | None = None, shortlist: int = 4
    ) -> dict[Skip, Closeness]:
        """Good sets of 1 to `count` parts to skip, for `early_exit.View`. Judge them on other text.

        Each step adds the part that leaves the least KL, among the `shortlist` that did the least
        harm when they were last tried.

        Args:
            count: The size of the last set.
            damage: From `damage`, whose keys are the candidates. By default, whole layers.
            shortlist: Trials in a step. With one for every part, the search is fully greedy.
        """
        check_integer("shortlist", shortlist, 1)
        check_integer("count", count, 1, (len(damage) if damage else self.depth) - 1)
        trials = damage or self.damage()
        chosen: Skip = ()
        harm: dict[int | str, float] = {}
        found, so_far = {}, 0.0
        while True:
            harm |= {part: closeness.kl - so_far for part, closeness in trials.items()}
            best = min(trials, key=harm.__getitem__)
            chosen, so_far = (*chosen, best), trials[best].kl
            found[checked_skips(chosen, self.depth)] = trials[best]
            del harm[best]
            if len(chosen) == count:
                return found
            next_best = sorted(harm, key=harm.__getitem__)[:shortlist]
            trials = {part: self.without([*chosen, part]) for part in next_best}

    def similarity(self, other: "Probe") -> Float[np.ndarray, "ours+1 theirs+1"]:
        """Linear CKA between each state of this model and each of another, of any width.

        The estimator is the unbiased one, since the plain one nears 1 for few tokens and wide
        models. States are at unit scale, so that a few huge ones do not decide.
        """
        if not np.array_equal(self._answers, other._answers) or len(self._answers) < 4:
            raise SpecdecError("Both probes need the same answers, of at least 4 tokens in all.")
        ours, theirs = (
            np.stack([_centred_gram(probe.states(i)) for i in range(probe.depth + 1)])
            for probe in (self, other)
        )
        return ours @ theirs.T

    def _lens_layers(self, heads: ExitHeads | None) -> list[int]:
        if heads is None:
            return list(range(self.depth + 1))
        check_heads(heads, self.model, (), "lens")
        return [*heads.layers, self.depth]

    def _read(self, layer: int, heads: ExitHeads | None) -> np.ndarray:
        return np.asarray(through_lens(heads, layer, jnp.asarray(self.states(layer))[None]))[0]

    def _logits(self, states: np.ndarray) -> Iterable[Float[Array, "chunk V"]]:
        return (self.model.logits(jnp.asarray(chunk[None]))[0] for chunk in _chunks(states))

    def _closeness(self, states: np.ndarray) -> Closeness:
        parts = map(_compare, self._logits(states), self._whole, _chunks(self._answers))
        agreement, kl, loss = np.concatenate(list(parts), 1)[:, : len(states)].mean(1).tolist()
        return Closeness(agreement, kl, float(np.exp(loss)))

    def _spelled(self, tokens: np.ndarray) -> list[str]:
        tokenizer = self.model.info.tokenizer
        return [
            (tokenizer and tokenizer.decode([token])) or f"<{token}>" for token in tokens.tolist()
        ]


def as_examples(texts: Sequence[Result | Example], model: Model) -> list[Example]:
    listed = texts if isinstance(texts, Sequence) else [texts]
    examples = [Example(t.prompt_tokens, t.tokens) if isinstance(t, Result) else t for t in listed]
    check_examples(examples, model)
    return examples


def _chunks(values: np.ndarray) -> np.ndarray:
    padding = [(0, -len(values) % _CHUNK)] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, padding).reshape(-1, _CHUNK, *values.shape[1:])


@jax.jit
def _compare(logits: Array, whole: Array, tokens: Int[Array, " N"]) -> Float[Array, "3 N"]:
    ours = jax.nn.log_softmax(logits)
    kl = (jnp.exp(whole) * (whole - ours)).sum(-1)
    return jnp.stack([ours.argmax(-1) == whole.argmax(-1), kl, -at_token(ours, tokens)])


def _centred_gram(states: np.ndarray) -> np.ndarray:
    """The U-centred products of all pairs of states (Szekely and Rizzo), as one unit vector."""
    states = np.asarray(unit_scale(jnp.asarray(states, jnp.float32)))
    states = states - states.mean(0)
    gram, count = states @ states.T, len(states)
    np.fill_diagonal(gram, 0)
    sums = gram.sum(0) / (count - 2)
    gram += sums.sum() / (count - 1) - sums - sums[:, None]
    np.fill_diagonal(gram, 0)
    return gram.ravel() / (np.linalg.norm(gram) or 1)
