"""A head's small vocabulary, which makes both its training and its drafts cheaper."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jaxtyping import Array, Float

from specdec.errors import SpecdecError, check_integer
from specdec.models import Transformer
from specdec.training.examples import Example, check_examples


def checked_ids(token_ids: Any, model: Transformer) -> np.ndarray | None:
    """In order, or None for the whole vocabulary."""
    if token_ids is None:
        return None
    ids, size = np.unique(token_ids), model.vocab_size
    if ids.dtype.kind not in "iu" or not ids.size or ids[0] < 0 or ids[-1] >= size:
        raise SpecdecError(f"token_ids must be a list of token ids below {size:,}.")
    return None if len(ids) == size else ids.astype(np.int32)


def commonest(examples: Sequence[Example], model: Transformer, size: int) -> np.ndarray:
    """The ids of the answers' commonest tokens."""
    check_examples(examples, model)
    check_integer("size", size, 1)
    answers = np.concatenate([example.answer for example in examples])
    return np.argsort(-np.bincount(answers, minlength=model.vocab_size), kind="stable")[:size]


def output_matrix(model: Transformer, token_ids: Any) -> Float[Array, "H size"]:
    """The model's own, for those tokens. It stays frozen."""
    table = model.params[model.config.output_table]["weight"]
    return lax.stop_gradient(table if token_ids is None else table[:, token_ids])


def with_output_of(model: Transformer, token_ids: Any) -> Transformer:
    """The model, with its logits cut to those tokens. It can no longer embed any."""
    table = {model.config.output_table: {"weight": output_matrix(model, token_ids)}}
    return dataclasses.replace(model, params=model.params | table)
