"""Small networks that are trained for one target and read its hidden states."""

import abc
import dataclasses
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specdec import ops
from specdec.contracts import Model, Nodes
from specdec.errors import SpecdecError
from specdec.models.config import Parameter, TransformerConfig, declare_parameters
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
        layer = model.params["layers"][-1]
        weights = [layer[name]["weight"] for name in ("qkv", "down")]
        return cls(model.info.name, tuple(np.asarray(_sample(weights)).tolist()))

    def matches(self, model: Transformer) -> bool:
        ours, theirs = np.array(self.sample), np.array(Signature.of(model).sample)
        stored_as = getattr(model.params["layers"][-1]["down"]["weight"], "format", None)
        steps = {"int8": 32, "int4": 2}.get(stored_as) if isinstance(stored_as, str) else None
        slack = abs(ours).max() / steps if steps else 0
        return ours.shape == theirs.shape and np.allclose(ours, theirs, _ROUNDING, slack)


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
    """The target's."""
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

    @property
    def size(self) -> int:
        return sum(parameter.size for parameter in jax.tree.leaves(self.declare()))

    @property
    def nbytes(self) -> int:
        return tree_bytes(self.params)

    def check(self, target: Model) -> None:
        """Refuses a target that these heads were not trained for."""
        if isinstance(target, Transformer) and target.config == self.config:
            is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(target))
            with jax.ensure_compile_time_eval():
                if is_traced or self.trained_for.matches(target):
                    return
        raise SpecdecError(
            f"These {self.kind} heads were trained for {self.trained_for.name}, and "
            f"{target.info.name} has other weights. Use that model, or train heads for this one."
        )


def unit_scale(hidden: Hidden) -> Hidden:
    """Hidden states with a mean square of 1. A final norm cannot tell the difference."""
    return ops.normalize(hidden, ops.Norm(jnp.ones(hidden.shape[-1])))


@pytree
class MedusaHeads(Heads):
    """Head `k` turns a last hidden state into the one `k + 1` tokens on (Cai et al., 2024).

    Each is one residual layer. Unlike the paper's, they share the target's output matrix.
    """

    kind = "medusa"
    count: int = static(default=4)

    def declare(self) -> Any:
        outputs, width = self.count * self.config.width, self.config.width
        weight, bias = Parameter("matrix", (outputs, width)), Parameter("plain", (outputs,))
        return {"ahead": {"weight": weight, "bias": bias}}

    def logits(self, target: Transformer, hidden: Hidden) -> Float[Array, "B T count V"]:
        hidden, arrays = unit_scale(hidden), self.params["ahead"]
        batch, tokens, width = hidden.shape
        updates = ops.linear(hidden, arrays["weight"], bias=arrays["bias"], activation="silu")
        states = hidden[:, :, None] + updates.reshape(batch, tokens, self.count, width)
        logits = target.logits(states.reshape(batch, -1, width))
        return logits.reshape(batch, tokens, self.count, -1)


@pytree
class EagleHead(Heads):
    """One layer that predicts a token's last hidden state (Li et al., arXiv 2401.15077).

    It reads the token's embedding and the last hidden state of the token before it.
    """

    kind = "eagle"

    def declare(self) -> Any:
        width = self.config.width
        fuse = {"weight": Parameter("matrix", (width, 2 * width))}
        return {"fuse": fuse, "layers": declare_parameters(self.config)["layers"][:1]}

    def layer(self, dtype: str) -> Transformer:
        """The layer as a model without embedding or head, with its own cache."""
        config = dataclasses.replace(self.config, layers=1, windows=(None,))
        native = isinstance(self.params["fuse"]["weight"], ops.Packed)
        return Transformer(self.params, config, native, "float32" if native else dtype)

    def fuse(self, target: Transformer, before: Hidden, nodes: Nodes) -> Hidden:
        """The layer's input."""
        both = jnp.concatenate([unit_scale(before), unit_scale(target.embed(nodes))], -1)
        return ops.linear(both, self.params["fuse"]["weight"], count=nodes.count)
