"""A differentiable pass without a cache, in which a mask says what each token sees."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specdec import ops
from specdec.models.layers import Block, Hidden
from specdec.models.rotary import Angles
from specdec.models.transformer import Transformer
from specdec.ops.attention_xla import prepare_heads
from specdec.ops.linear import precision_for
from specdec.pytrees import pytree


@pytree
class Sight:
    """Takes the place of a cache's layout. Every token must see at least itself."""

    positions: Int[Array, "B T"]
    mask: Bool[Array, "B T T"]
    """Whether the first token sees the second."""

    @property
    def count(self) -> None:
        return None


class _MaskedBlock(Block):
    """A layer whose matrices may each have a low-rank update, `lora_in @ lora_out`."""

    @nn.nowrap
    def dense(self, name: str, x: Array, count: Array | None, **options: Any) -> Array:
        arrays = self.arrays(name)
        if norm := options.pop("norm", None):
            x = _normalize(x, norm)
        bias = arrays.get("bias")
        if "lora_in" in arrays:
            narrow = ops.linear(x, arrays["lora_in"])
            bias = ops.linear(narrow, arrays["lora_out"], bias=bias, out_dtype=jnp.float32)
        elif options.get("gated") and bias is None:
            # On the CPU, weaving gate and value costs more in activations than in weights.
            gate, value = arrays["weight"][:, 0::2], arrays["weight"][:, 1::2]
            return ops.linear(x, gate, activation=options["activation"]) * ops.linear(x, value)
        return ops.linear(x, arrays["weight"], bias=bias, **options)

    @nn.nowrap
    def attend(self, qkv: Array, kv: Any, sight: Sight, **options: Any) -> tuple[Array, Any]:  # type: ignore[override]
        rotary, window, cap = options["rotary"], options["window"], options["soft_cap"]
        batch, tokens, kv_heads, _, head_dim = qkv.shape
        queries, keys, values = jnp.split(qkv, [qkv.shape[3] - 2, qkv.shape[3] - 1], axis=3)
        queries = prepare_heads(queries, options["query_norm"], rotary) * options["scale"]
        keys = prepare_heads(keys, options["key_norm"], rotary)
        queries, keys, values = (
            lax.collapse(heads.astype(qkv.dtype).transpose(0, 2, 3, 1, 4), 2, 4)
            for heads in (queries, keys, values)
        )
        einsum = functools.partial(
            jnp.einsum, precision=precision_for(qkv.dtype), preferred_element_type=jnp.float32
        )
        scores = einsum("bhtd,bhcd->bhtc", queries, keys)
        if cap:
            scores = cap * jnp.tanh(scores / cap)
        seen = sight.mask
        if window is not None:
            seen &= sight.positions[:, :, None] - sight.positions[:, None, :] < window
        scores += jnp.tile(jnp.where(seen, 0, -1e30), (1, scores.shape[2] // tokens, 1))[:, None]
        odds = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
        mixed = einsum("bhtc,bhcd->bhtd", odds.astype(qkv.dtype), values)
        mixed = (mixed / odds.sum(-1, keepdims=True)).reshape(batch, kv_heads, -1, tokens, head_dim)
        return lax.collapse(mixed.transpose(0, 3, 1, 2, 4), 2).astype(qkv.dtype), kv


def masked_layer(
    model: Transformer, layer: int, hidden: Hidden, sight: Sight, *, remat: bool = False
) -> Hidden:
    """Runs one layer. With `remat`, the backward pass computes its inner values again."""
    config = model.config
    block = _MaskedBlock(config, config.window(layer), config.layer_scale(layer), False)
    rope = config.layer_rope(layer)
    angles = rope.angles(sight.positions, config.head_dim) if rope else None
    run = jax.checkpoint(_run, static_argnums=(0,)) if remat else _run
    return run(block, model.params["layers"][layer], hidden, sight, angles)


@functools.partial(jax.jit, static_argnums=0)
def _run(block: Block, params: Any, hidden: Hidden, sight: Sight, angles: Angles | None) -> Any:
    unused = ops.KV(*jnp.zeros((2, 0, block.config.kv_heads, 0, 0)))
    return block.apply({"params": params}, hidden, unused, sight, angles)[0]


def _normalize(x: Array, norm: ops.Norm) -> Array:
    """Like `ops.normalize`, whose fixed order of summation is slow to differentiate."""
    y = x.astype(jnp.float32)
    if norm.center:
        y -= y.mean(-1, keepdims=True)
    y = y * lax.rsqrt((y * y).mean(-1, keepdims=True) + norm.eps) * norm.scale
    return (y if norm.bias is None else y + norm.bias).astype(x.dtype)
