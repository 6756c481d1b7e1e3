"""The multi-token prediction layer that comes with Qwen3.5 and Qwen3-Next."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from specdec.contracts import Model, Nodes
from specdec.models.heads.autoregressive import AutoregressiveHead
from specdec.models.layers import Hidden
from specdec.models.parameters import ResidualStream
from specdec.pytrees import pytree, static


@pytree
class MtpHead(AutoregressiveHead):
    """One more layer of the target's kind, which shares its embedding and its output matrix.

    Features are last hidden states *after* the final norm: the target's, or the head's own.
    """

    kind = "mtp"

    norm_output: bool = static(default=True, kw_only=True)

    def declare(self) -> Any:
        stream = ResidualStream(self.config.width)
        norms = dict.fromkeys(("target_norm", "embedding_norm", "feature_norm"), stream.norm())
        fuse = ResidualStream(2 * stream.width).reader(stream.width, None)
        return super().declare() | norms | {"fuse": fuse}

    def target_features(self, taps: tuple[Hidden, ...], count: Int[Array, " B"] | None) -> Hidden:
        return self.normalize("target_norm", taps[0]).astype(self.dtype)

    def fuse(self, target: Model, before: Hidden, nodes: Nodes) -> Hidden:
        embedded = self.normalize("embedding_norm", self.embed(target, nodes))
        both = jnp.concatenate([embedded, self.normalize("feature_norm", before)], -1)
        return self.weights(nodes.count).dense("fuse", both)
