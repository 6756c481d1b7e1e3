"""Heads with a config of their own: its layers, taps, vocabulary and output matrix."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.contracts import Model, Nodes
from specdec.errors import SpecdecError
from specdec.models.axes import Axis
from specdec.models.config import declare_parameters
from specdec.models.heads.base import Heads
from specdec.models.layers import Hidden, Weights
from specdec.models.parameters import Parameter, module
from specdec.models.sharding import whole
from specdec.models.transformer import Transformer
from specdec.pytrees import pytree, static


@dataclasses.dataclass(frozen=True)
class TargetSpec:
    """What a head's checkpoint says about its target. None stands for what it does not say."""

    width: int
    layers: int | None = None
    name: str | None = dataclasses.field(default=None, compare=False)


@pytree
class DraftHead(Heads):
    """A few decoder layers that read the target's hidden states.

    Here `config` describes the head's own layers, and its `vocab_size` is the target's. The weight
    signature `trained_for` is empty unless specdec trained the head. A subclass sets `kind`, and
    adds its other modules to `declare`.

    Attributes:
        taps: The target's states that it reads, in order. Tap `i` comes after `i` layers.
        target: The target that it was made for.
        has_embedding: Whether it has its own embedding. If not, it borrows the target's.
        output_size: The rows of its own output matrix. With None, it borrows the target's.
        token_ids: With a small vocabulary, the target's id for each of those rows.
        native: As for `Transformer`, like `dtype` and `is_split`.
    """

    _: dataclasses.KW_ONLY
    taps: tuple[int, ...] = static()
    target: TargetSpec = static()
    has_embedding: bool = static(default=False)
    output_size: int | None = static(default=None)
    token_ids: Int[Array, " output_size"] | None = dataclasses.field(default=None, repr=False)
    native: bool = static(default=False)
    dtype: str = static(default="float32")
    is_split: bool = static(default=False)

    def declare(self) -> Any:
        """The modules "layers" and "final_norm", and its own "embedding" and "head" if any."""
        full = declare_parameters(self.config)
        names = ("layers", "final_norm", *["embedding"] * self.has_embedding)
        tree = {name: full[name] for name in names}
        if size := self.output_size:
            # A matrix and not a table, since a draft can afford four bits there.
            axes = Axis("vocab", size), None
            tree["head"] = module(Parameter("matrix", (size, self.config.width), axes))
        return tree

    @property
    def stack(self) -> Transformer:
        """The layers as a model, for `init_cache`, `run_layers`, `commit` and `masked_layer`."""
        return Transformer(
            self.params, self.config, self.native, self.dtype, is_split=self.is_split
        )

    def weights(self, count: Int[Array, " B"] | None = None) -> Weights:
        """The modules outside the layers, for the first `count` tokens of each row."""
        return self.stack.weights(self.params, count)

    def normalize(self, name: str, hidden: Hidden) -> Hidden:
        """Applies the norm of that name, if the head has one."""
        norm = self.weights().norm(name)
        return hidden if norm is None else ops.normalize(hidden, norm)

    def embed(self, target: Model, nodes: Nodes) -> Hidden:
        """The tokens' rows of the embedding, without any scale."""
        if not self.has_embedding:
            return target.embed(nodes, raw=True).astype(self.dtype)
        return whole(ops.embed(self.params["embedding"]["weight"], nodes.tokens)).astype(self.dtype)

    def project(
        self, target: Model, normed: Hidden, count: Int[Array, " B"] | None = None
    ) -> Float[Array, "B T V"]:
        """The output matrix alone. With `token_ids`, the logits are in the small vocabulary."""
        if self.output_size is None:
            return target.logits(normed, count, raw=True)
        return whole(self.weights(count).dense("head", normed, out_dtype=jnp.float32))

    def _check_shape(self, target: Model) -> None:
        layers = depth_of(target)
        made_for = self.target.name or "the model that it was trained for"
        remedy = f"Use {made_for} as the target, or a head that was made for {target.info.name}."

        def compare(what: str, wanted: int | None, found: int | None) -> None:
            if None not in (wanted, found) and wanted != found:
                raise SpecdecError(
                    f"This {self.kind} head is for a target with {what} {wanted:,}, and "
                    f"{target.info.name} has {found:,}. {remedy}"
                )

        compare("a vocabulary of", self.config.vocab_size, target.vocab_size)
        compare("a depth of", self.target.layers, layers)
        if min(self.taps) < 0 or (layers is not None and max(self.taps) > layers):
            raise SpecdecError(
                f"This {self.kind} head reads the hidden states after {list(self.taps)} layers, "
                f"and {target.info.name} has {layers} layers. {remedy}"
            )
        for width in _tap_widths(target, self.taps):
            compare("a width of", self.target.width, width)


def depth_of(target: Model) -> int | None:
    """The number of layers, which the `Model` contract does not tell."""
    return target.config.layers if isinstance(target, Transformer) else None


def _tap_widths(target: Model, taps: tuple[int, ...]) -> list[int]:
    if isinstance(target, Transformer):
        return [target.config.width]

    def tapped(model: Model) -> tuple[Array, ...]:
        one = jnp.ones(1, jnp.int32)
        nodes = Nodes.chain(one[:, None], one - 1, one)
        return model.extend(model.init_cache(1, 2, 1), nodes, taps)[0].taps

    if len(states := jax.eval_shape(tapped, target)) != len(taps):
        raise SpecdecError(
            f"This head reads the hidden states after {list(taps)} layers, which "
            f"{target.info.name} does not give. Return them from its `extend`, in `Scores.taps`."
        )
    return [state.shape[-1] for state in states]
