"""What the heads that `drafters.Eagle` runs have in common."""

import abc
from typing import ClassVar

from jaxtyping import Array, Float, Int

from specdec.contracts import Model, Nodes
from specdec.models.heads.base import Heads
from specdec.models.heads.draft_head import DraftHead
from specdec.models.layers import Hidden
from specdec.models.transformer import Transformer
from specdec.pytrees import pytree, static


class Autoregressive(Heads):
    """Reads a token together with a *feature* of the token before it, and predicts the next token.

    Along the text, features come from the target's taps. Along a draft, they are the head's own.
    """

    skipped: ClassVar[int] = 1
    """The leading tokens that get no entry in its KV cache. No state precedes the first."""

    @abc.abstractmethod
    def target_features(self, taps: tuple[Hidden, ...], count: Int[Array, " B"] | None) -> Hidden:
        """The features of the first `count` tokens of each row, from the target's states."""

    @abc.abstractmethod
    def fuse(self, target: Model, before: Hidden, nodes: Nodes) -> Hidden:
        """The first layer's input, from the tokens and the features before them."""

    @abc.abstractmethod
    def decoder(self, target: Model) -> Transformer:
        """Its layers, as a model with a KV cache of its own."""

    def own_features(self, hidden: Hidden) -> Hidden:
        """The features, from the last layer's output."""
        return hidden

    @abc.abstractmethod
    def logits(
        self, target: Model, features: Hidden, count: Int[Array, " B"] | None = None
    ) -> Float[Array, "B T V"]:
        """The logits of the next token, from the head's own features."""


@pytree
class AutoregressiveHead(DraftHead, Autoregressive):
    """One with a config and a final norm of its own.

    Attributes:
        norm_output: Whether its own features have passed the final norm.
        norm_logits: Whether features that have not do so before the output matrix.
        logit_scale: Multiplies the logits.
    """

    norm_output: bool = static(default=False, kw_only=True)
    norm_logits: bool = static(default=True, kw_only=True)
    logit_scale: float = static(default=1.0, kw_only=True)

    def decoder(self, target: Model) -> Transformer:
        return self.stack

    def own_features(self, hidden: Hidden) -> Hidden:
        return self.normalize("final_norm", hidden) if self.norm_output else hidden

    def logits(
        self, target: Model, features: Hidden, count: Int[Array, " B"] | None = None
    ) -> Float[Array, "B T V"]:
        is_ready = self.norm_output or not self.norm_logits
        normed = features if is_ready else self.normalize("final_norm", features)
        return self.project(target, normed, count) * self.logit_scale
