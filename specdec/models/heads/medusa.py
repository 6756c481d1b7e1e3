"""Medusa's decoding heads."""

from typing import Any

from jaxtyping import Array, Float

from specdec import ops
from specdec.models.heads.base import Heads, unit_scale
from specdec.models.layers import Hidden
from specdec.models.parameters import Parameter
from specdec.models.transformer import Transformer
from specdec.pytrees import pytree, static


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
