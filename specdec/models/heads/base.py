"""What all trained heads share: their weights, and the check of their target."""

import abc
import dataclasses
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specdec import ops
from specdec.contracts import Model
from specdec.errors import SpecdecError
from specdec.models.config import TransformerConfig
from specdec.models.encoder import refuse_encoder
from specdec.models.layers import Hidden
from specdec.models.sharding import whole
from specdec.models.transformer import Transformer
from specdec.pytrees import pytree, static, tree_bytes

_SAMPLED = 16
_ROUNDING = 2**-7


@dataclasses.dataclass(frozen=True)
class Signature:
    """Recognises a model by a sample of its weights, at whatever precision it was loaded.

    All instances compare equal, like those of `ModelInfo`.
    """

    name: str = dataclasses.field(default="no model", compare=False)
    sample: tuple[float, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, model: Transformer) -> "Signature":
        return cls(model.info.name, tuple(np.asarray(_sample(_sampled(model))).tolist()))

    def matches(self, model: Transformer) -> bool:
        ours, theirs = np.array(self.sample), np.array(Signature.of(model).sample)
        weight = _sampled(model)[-1]
        is_formatted = isinstance(weight, ops.Packed | ops.Quantized)
        # Our own sample may come from int16, which rounds small weights more than bfloat16 does.
        formats = ("int16", weight.format) if is_formatted else ("int16",)
        slack = abs(ours).max(initial=0) * max(ops.traits(name).error for name in formats)
        return ours.shape == theirs.shape and np.allclose(ours, theirs, _ROUNDING, slack)

    def accepts(self, model: Any) -> bool:
        """`matches`, also under `jit`, where traced weights cannot be read and so pass."""
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(model))
        with jax.ensure_compile_time_eval():
            return is_traced or self.matches(model)


def _sampled(model: Transformer) -> list[Any]:
    """The last layer's first and last matrices."""
    names = model.config.layer(model.config.layers - 1).matrices()
    return [model.params["layers"][-1][name]["weight"] for name in (names[0], names[-1])]


@jax.jit
def _sample(weights: list[ops.Weight]) -> Array:
    parts = [ops.embed(w, jnp.arange(2))[:, :_SAMPLED].ravel() for w in weights]
    return whole(jnp.concatenate(parts)[None])[0]  # So that every host can read it.


@pytree
class Heads(abc.ABC):
    """Weights trained for a frozen target. A subclass sets `kind` and declares its parameters.

    Its own static fields must be JSON numbers, strings or tuples of them.
    """

    kind: ClassVar[str]

    params: dict[str, Any] = dataclasses.field(repr=False)
    config: TransformerConfig = static(repr=False)
    """The target's, except in a `DraftHead`."""
    trained_for: Signature = static(default=Signature())

    @abc.abstractmethod
    def declare(self) -> Any:
        """The tree of `params`, with a `Parameter` for each array."""

    @property
    def info(self) -> NoReturn:
        """Reached only by code that was given heads in place of a model."""
        raise SpecdecError(
            f"These are {self.kind} heads for {self.trained_for.name}, not a model. Use that model "
            "as the target, and pass them to a drafter or with --heads."
        )

    has_encoder = info

    @property
    def size(self) -> int:
        return sum(parameter.size for parameter in jax.tree.leaves(self.declare()))

    @property
    def nbytes(self) -> int:
        return tree_bytes(self.params)

    def check(self, target: Model) -> None:
        """Refuses a target of another shape, or of other weights if the heads have a signature."""
        refuse_encoder(target, "Drafting with a head")
        self._check_shape(target)
        is_signed = self.trained_for.sample and isinstance(target, Transformer)
        if is_signed and not self.trained_for.accepts(target):
            raise SpecdecError(
                f"{self._mismatch(target, 'other weights')} A draft head accepts a fine-tune of "
                "that model with strict=False in specdec.drafters.load."
            )

    def _check_shape(self, target: Model) -> None:
        """The target's context may differ."""
        if not isinstance(target, Transformer) or _sizes(target.config) != _sizes(self.config):
            raise SpecdecError(self._mismatch(target, "other sizes"))

    def _mismatch(self, target: Model, difference: str) -> str:
        return (
            f"These {self.kind} heads were trained for {self.trained_for.name}, and "
            f"{target.info.name} has {difference}. Use that model, or heads for this one."
        )


def _sizes(config: TransformerConfig) -> tuple[Any, ...]:
    return config.vocab_size, config.width, config.layers, config.tied_head


def unit_scale(hidden: Hidden) -> Hidden:
    """Hidden states with a mean square of 1. A final norm cannot tell the difference."""
    return ops.normalize(hidden, ops.Norm(jnp.ones(hidden.shape[-1])))
