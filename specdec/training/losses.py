"""Distances between next-token distributions, for each place. All take logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.ops.reductions import at_token

Logits = Float[Array, "*places V"]
Losses = Float[Array, "*places"]


def cross_entropy(logits: Logits, tokens: Int[Array, "*places"], smoothing: float = 0.0) -> Losses:
    """`smoothing` is the share of the label that is spread evenly over the vocabulary."""
    label = (1 - smoothing) * at_token(logits, tokens) + smoothing * logits.mean(-1)
    return jax.nn.logsumexp(logits, -1) - label


def forward_kl(teacher: Logits, student: Logits) -> Losses:
    """KL(teacher || student)."""
    ours, theirs = jax.nn.log_softmax(teacher), jax.nn.log_softmax(student)
    return (jnp.exp(ours) * (ours - theirs)).sum(-1)


def total_variation(teacher: Logits, student: Logits) -> Losses:
    """One minus the acceptance probability of the student's token under rejection sampling."""
    return jnp.abs(jax.nn.softmax(teacher) - jax.nn.softmax(student)).sum(-1) / 2


DIVERGENCES: dict[str, Callable[[Logits, Logits], Losses]] = {
    "forward_kl": forward_kl,
    "reverse_kl": lambda teacher, student: forward_kl(student, teacher),
    "total_variation": total_variation,
}
