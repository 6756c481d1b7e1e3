"""Whether early layers can stand in for a model: what they predict, and what exits cost."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import optimize, special, stats

from specdec.analysis.probes import as_examples
from specdec.contracts import Model
from specdec.early_exit.heads import ExitHeads, check_heads, through_lens
from specdec.errors import SpecdecError
from specdec.models import Transformer
from specdec.ops.reductions import at_token
from specdec.results import Result
from specdec.runtime.scoring import predictions
from specdec.training.examples import Example
from specdec.training.recording import Recording

_CHUNK = 128


@dataclasses.dataclass(frozen=True)
class Fidelity:
    """What the whole model thinks of some answers.

    Attributes:
        agreement: The share of tokens that are its own top choice after the text before them.
        perplexity: For each token. Loops lower it, so read it beside the agreement.
    """

    agreement: float
    perplexity: float


def fidelity(model: Model, texts: Sequence[Result | Example]) -> Fidelity:
    """Scores answers under `model`. A lossy target's own `logprobs` cannot tell its quality."""
    answers = as_examples(texts, model)
    found = [predictions(model, each.prompt, each.answer) for each in answers]
    top, _, logprobs = map(np.concatenate, zip(*found, strict=True))
    agrees = top == np.concatenate([answer.answer for answer in answers])
    return Fidelity(float(agrees.mean()), float(np.exp(-logprobs.mean(dtype=float))))


def confidences(
    model: Transformer, recording: Recording, layer: int, heads: ExitHeads | None = None
) -> Float[np.ndarray, " N"]:
    """What `Confirm` would compare with its threshold: the heads' probe, or else the lens."""
    check_heads(heads, model, [layer])
    if recording.proposed is None or layer not in (
        layers := (*recording.layers, model.config.layers)
    ):
        raise SpecdecError(f"This needs a recording of layer {layer} that was made with a draft.")
    columns = recording.states[:, layers.index(layer)], recording.proposed, recording.confidence
    count = len(recording.tokens)
    rows = np.arange(count + -count % _CHUNK).clip(0, count - 1).reshape(-1, 1, _CHUNK)
    found = [_confidence(model, heads, layer, *(np.asarray(x)[i] for x in columns)) for i in rows]
    return np.concatenate(found, 1)[0, :count]


def _confidence(
    model: Transformer, heads: ExitHeads | None, layer: int, *columns: np.ndarray
) -> Array:
    states, proposed, confidence = map(jnp.asarray, columns)
    states = states.astype(jnp.float32)
    if heads is not None and "probe" in heads.parts:
        return jax.nn.sigmoid(heads.probe(model, layer, states, proposed, confidence))
    return at_token(jax.nn.softmax(model.logits(through_lens(heads, layer, states))), proposed)


def combined(
    known: Sequence[np.ndarray], truth: np.ndarray, signals: Sequence[np.ndarray]
) -> np.ndarray:
    """Several probabilities as one score, by a logistic regression fitted on the `known` ones."""

    def features(columns: Sequence[np.ndarray]) -> np.ndarray:
        odds = special.logit(np.clip(np.array(columns, float), 1e-9, 1 - 1e-4))
        return np.vstack([odds, np.ones(odds.shape[1])]).T

    signed = features(known) * np.where(truth, 1, -1)[:, None]
    fit = optimize.minimize(
        lambda w: w @ w - special.log_expit(signed @ w).sum(), np.zeros(signed.shape[1])
    )
    return features(signals) @ fit.x


def auroc(scores: Float[np.ndarray, " N"], truth: Bool[np.ndarray, " N"]) -> float:
    """How often a true case scores above a false one. 0.5 means no skill, or too few cases."""
    if truth.all() or not truth.any():
        return 0.5
    found = stats.mannwhitneyu(scores[truth], scores[~truth], method="asymptotic").statistic
    return float(found / truth.sum() / (~truth).sum())


def auroc_gain(
    scores: np.ndarray, baseline: np.ndarray, truth: np.ndarray, groups: np.ndarray
) -> tuple[float, float, float]:
    """The gain in AUROC over a baseline, with a 95% bootstrap interval over whole groups."""
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]

    def gain(chosen: Sequence[int] | np.ndarray) -> float:
        rows = np.concatenate([members[i] for i in chosen])
        return auroc(scores[rows], truth[rows]) - auroc(baseline[rows], truth[rows])

    draws = np.random.default_rng(0).integers(0, len(members), (200, len(members)))
    low, high = np.quantile(list(map(gain, draws)), [0.025, 0.975]).tolist()
    return gain(range(len(members))), low, high


def coverage(scores: np.ndarray, truth: np.ndarray, precision: float) -> float:
    """The largest share of cases that a threshold lets through with this share of them true."""
    order = np.argsort(-scores)
    is_cut = np.append(np.diff(scores[order]) < 0, True)
    taken = np.arange(1, len(order) + 1)
    return float(
        taken[is_cut & (truth[order].cumsum() >= precision * taken)].max(initial=0) / len(order)
    )
