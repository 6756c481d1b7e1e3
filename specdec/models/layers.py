"""The Linen modules of the transformer.

They read their parameters with `get_variable`, since `param` would check the shape of a packed
weight. `config.declare_parameters` lists the arrays.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec import ops
from specdec.models.config import TransformerConfig
from specdec.models.rotary import Angles
from specdec.models.sharding import is_on_tpu, whole

Hidden = Float[Array, "B T H"]
_TPU_LANES = 128


class _Module(nn.Module):
    config: TransformerConfig

    @nn.nowrap
    def arrays(self, name: str) -> dict[str, Any]:
        return self.get_variable("params", name)

    @nn.nowrap
    def norm(self, name: str) -> ops.Norm:
        arrays, config = self.arrays(name), self.config
        return ops.Norm(arrays["weight"], arrays.get("bias"), config.norm_eps, config.layer_norm)

    @nn.nowrap
    def dense(self, name: str, x: Array, count: Array | None, **options: Any) -> Array:
        arrays = self.arrays(name)
        return ops.linear(x, arrays["weight"], count=count, bias=arrays.get("bias"), **options)


class Embedding(_Module):
    """Tokens to float32 hidden states."""

    def __call__(self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"]) -> Hidden:
        hidden = ops.embed(self.arrays("embedding")["weight"], tokens) * self.config.embedding_scale
        if self.config.rope is None:
            # Clipped, since a draft may run past the last position.
            hidden += jnp.take(self.arrays("positions")["weight"], positions, axis=0, mode="clip")
        return whole(hidden)


class Block(_Module):
    """One layer. Without output norms it is five operations, with no arithmetic between them."""

    window: int | None
    scale: float
    native: bool

    def __call__(
        self, hidden: Hidden, kv: ops.KV, layout: ops.Layout, angles: Angles | None
    ) -> tuple[Hidden, ops.KV]:
        config, count = self.config, layout.count
        qkv = self.dense("qkv", hidden, count, norm=self.norm("attention_norm"))
        mixed, kv = self.attend(
            qkv.reshape(*hidden.shape[:2], kv.keys.shape[1], -1, config.head_dim),
            kv,
            layout,
            native=self.native,
            scale=self.scale,
            rotary=angles,
            query_norm=self.norm("query_norm") if config.head_norms else None,
            key_norm=self.norm("key_norm") if config.head_norms else None,
            window=self.window,
            soft_cap=config.attention_cap,
        )
        attended = self.add("out", mixed, count, hidden)
        inner = self.dense(
            "up",
            hidden if config.parallel else attended,
            count,
            norm=self.norm("mlp_norm"),
            activation=config.activation,
            gated=config.gated,
        )
        return self.add("down", inner, count, attended), kv

    @nn.nowrap
    def attend(self, *arrays: Any, **options: Any) -> tuple[Array, ops.KV]:
        return ops.attention(*arrays, **options)

    @nn.nowrap
    def add(self, name: str, x: Array, count: Array, residual: Hidden) -> Hidden:
        """Projects `x` into the residual stream."""
        if not self.config.output_norms:
            return whole(self.dense(name, x, count, residual=residual))
        update = ops.normalize(whole(self.dense(name, x, count)), self.norm(f"{name}_norm"))
        return residual + update.astype(residual.dtype)


def empty_kv(block: dict[str, Any], head_dim: int, batch: int, entries: int, dtype: str) -> ops.KV:
    """The cache of a `Block` with these parameters, whose heads a mesh may have multiplied."""
    heads = (block["qkv"]["weight"].shape[1] - block["out"]["weight"].shape[0]) // (2 * head_dim)
    # Unless the cache fills whole tiles, a TPU keeps copying it from one layout to another.
    tile = _TPU_LANES if is_on_tpu(block) else 1
    shape = (batch, heads, entries + -entries % tile, head_dim + -head_dim % tile)
    return ops.KV(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))


class Head(_Module):
    """Hidden states to float32 logits, through the final norm."""

    def __call__(self, hidden: Hidden, count: Int[Array, " B"] | None) -> Float[Array, "B T V"]:
        table = "embedding" if self.config.tied_head else "head"
        logits = self.dense(
            table, hidden, count, norm=self.norm("final_norm"), out_dtype=jnp.float32
        )
        cap = self.config.logit_cap
        return whole(logits if cap is None else cap * jnp.tanh(logits / cap))
