"""How a run is optimised, whatever its objective."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from specdec.errors import check_integer, set_integer, set_number
from specdec.storage.identity import field_values
from specdec.training.objective import check_choice

_CHOICES = {
    "optimizer": ("adamw", "muon"),
    "sharding": ("none", "data", "full"),
    "dtype": ("float32", "bfloat16"),
    "remat": (False, True),
}
_FREE_TO_CHANGE = ("checkpoint_every", "remat", "sharding")
_QUINTIC = 3.4445, -4.775, 2.0315
"""Muon's coefficients (Jordan et al., 2024)."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """The trainer's settings.

    Attributes:
        steps: Updates of the weights.
        rows: Rows in a batch, on all devices together.
        length: Tokens in a row. As many examples are packed into it as fit.
        scored: The most places in a row where a term of the loss reads logits. By default,
            `length`. Fewer save time and memory when the vocabulary is large.
        accumulate: Batches whose gradients make one update.
        together: Examples of one group that follow each other, so that a row reads their common
            start once.
        optimizer: "adamw", or "muon", which orthogonalises the updates of the layers' matrices.
        learning_rate: The peak. It rises for the `warmup` share of the steps and falls as a cosine.
        clip: The largest norm of a gradient.
        sharding: "data" splits each batch over all devices. "full" splits the weights and the
            optimiser's state too.
        dtype: Of activations and Muon's products. Weights and the optimiser's state stay float32.
        remat: Compute each layer again in the backward pass, instead of keeping its values.
    """

    steps: int = 1000
    rows: int = 4
    length: int = 256
    scored: int | None = None
    accumulate: int = 1
    together: int = 1
    optimizer: str = "adamw"
    learning_rate: float = 1e-4
    warmup: float = 0.03
    weight_decay: float = 0.0
    clip: float = 1.0
    sharding: str = "none"
    dtype: str = "float32"
    remat: bool = False
    checkpoint_every: int = 100
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "rows", "length", "accumulate", "together", "checkpoint_every"):
            set_integer(self, name, 1)
        set_integer(self, "seed", 0)
        if self.scored is not None:
            check_integer("scored", self.scored, 1)
        set_number(self, "learning_rate", 1e-12)
        set_number(self, "warmup", 0, 0.5)
        set_number(self, "weight_decay", 0)
        set_number(self, "clip", 1e-12)
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share with the one that was stopped."""
        return {k: value for k, value in field_values(self).items() if k not in _FREE_TO_CHANGE}

    def schedule(self) -> optax.Schedule:
        rising, peak = int(self.warmup * self.steps), self.learning_rate
        return optax.warmup_cosine_decay_schedule(peak / (rising + 1), peak, rising, self.steps)

    def make_optimizer(self) -> optax.GradientTransformation:
        rule = optax.scale_by_adam(b2=0.98)
        if self.optimizer == "muon":
            rule = optax.partition({"adam": rule, "muon": _muon(self.dtype)}, _muon_labels)
        return optax.chain(
            optax.clip_by_global_norm(self.clip),
            rule,
            optax.add_decayed_weights(
                self.weight_decay, lambda params: jax.tree.map(lambda x: x.ndim > 1, params)
            ),
            optax.scale_by_learning_rate(self.schedule()),
        )


def _muon(dtype: str) -> optax.GradientTransformation:
    """Scaled to the size of Adam's updates, so that one learning rate serves both."""
    axes = optax.contrib.MuonDimensionNumbers(0, 1)
    # Without its own iterations, which are in float32, this gives the momentum at a norm of 1.
    momentum = optax.contrib.scale_by_muon(
        ns_steps=0, weight_dimension_numbers=lambda params: jax.tree.map(lambda _: axes, params)
    )
    orthogonalise = optax.stateless_with_tree_map(
        lambda update, _: _orthogonalised(update, dtype) * 0.2 * max(update.shape) ** 0.5
    )
    return optax.chain(momentum, orthogonalise)


def _orthogonalised(matrix: Array, dtype: str) -> Array:
    """Five Newton-Schulz iterations, which bring the singular values near 1."""

    def product(left: Array, right: Array) -> Array:
        left, right = left.astype(dtype), right.astype(dtype)
        return jnp.matmul(left, right, preferred_element_type=jnp.float32)

    def iterate(_: Array, x: Array) -> Array:
        gram, (a, b, c) = product(x, x.T), _QUINTIC
        return a * x + product(b * gram + c * product(gram, gram), x)

    is_tall = matrix.shape[0] > matrix.shape[1]
    result = lax.fori_loop(0, 5, iterate, matrix.T if is_tall else matrix)
    return result.T if is_tall else result


def _muon_labels(params: Any) -> Any:
    def label(path: tuple[Any, ...], array: Any) -> str:
        tables = ("embedding", "head", "positions", "predecessors", "successors")
        is_table = getattr(path[0], "key", None) in tables
        return "muon" if array.ndim == 2 and not is_table else "adam"

    return jax.tree.map_with_path(label, params)
