"""Watches a model in training for a collapse into repetition."""

import dataclasses
import warnings
from collections.abc import Sequence

import jax
import numpy as np

from specdec.api import generate
from specdec.checkpoints.export import declared_layout
from specdec.decoding.statistics import Stats
from specdec.drafters import Jacobi
from specdec.models import Transformer
from specdec.models.config import declare_parameters
from specdec.models.precision import Precision
from specdec.training.examples import Example
from specdec.training.repetition import is_repetitive

_ALARM = 0.5
_FEWEST_TOKENS = 32


def watch_for_collapse(model: Transformer, examples: Sequence[Example]) -> dict[str, float]:
    """Answers the prompts, and warns if half of the answers loop. None of the examples' do."""
    results = generate(
        _for_decoding(model),
        [list(example.prompt) for example in examples],
        drafter=Jacobi(),
        max_new_tokens=max(_FEWEST_TOKENS, *(len(example.answer) for example in examples)),
        seed=0,
    )
    share = float(np.mean([is_repetitive(result.tokens) for result in results]))
    if share >= _ALARM:
        warnings.warn(
            f"{share:.0%} of the model's answers have collapsed into repetition. If that lasts, "
            "raise next_token, set labels='reference' or lower learning_rate.",
            stacklevel=2,
        )
    passes = Stats.pooled([result.stats for result in results]).tokens_per_round
    return {"repetitive": share, "tokens_per_pass": passes or 0.0}


def _for_decoding(model: Transformer) -> Transformer:
    """Packed for the CPU kernels, where there are any."""
    precision = Precision.choose("float32", None, None)
    if not precision.native or jax.process_count() > 1:
        return model
    params = jax.tree.map(
        lambda parameter, array: precision.store(parameter, declared_layout(parameter, array)),
        declare_parameters(model.config),
        model.params,
    )
    return dataclasses.replace(model, params=params, native=True)
