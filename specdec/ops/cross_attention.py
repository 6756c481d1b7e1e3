"""Attention over a source: every token sees all of it, and writes nothing."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.ops.attention import attention
from specdec.ops.attention_pallas import LOWEST
from specdec.ops.attention_xla import at_offsets
from specdec.ops.cache import KV, Layout
from specdec.ops.platforms import precision_for


def cross_attention(
    queries: Float[Array, "B T H D"],
    kv: KV,
    length: Int[Array, " B"],
    count: Int[Array, " B"],
    *,
    native: bool,
    scale: float,
    position_bias: Float[Array, "H 1 2*R+1"] | None = None,
) -> Float[Array, "B T H*D"]:
    """Lets each row's first `count` tokens attend to the first `length` entries of `kv`.

    An encoder attends to its own keys this way. For `position_bias`, token `t` is at position `t`.
    """
    if not native:
        return _xla_cross_attention(queries, kv, length, position_bias, scale)
    rows, tokens = queries.shape[:2]
    # Without tentative slots, the kernel reads the committed entries alone.
    no_slots, positions = jnp.zeros((rows, 0), jnp.int32), jnp.zeros((rows, tokens), jnp.int32)
    layout = Layout(length, jnp.zeros_like(length), count, no_slots, positions, is_causal=False)
    return attention(
        queries[:, :, :, None],
        kv,
        layout,
        native=True,
        scale=scale,
        kv_parts=0,
        position_bias=position_bias,
    )[0]


@functools.partial(jax.jit, static_argnames="scale")
def _xla_cross_attention(
    queries: Array, kv: KV, length: Array, position_bias: Array | None, scale: float
) -> Array:
    dtype, entries = kv.keys.dtype, jnp.arange(kv.keys.shape[2])
    einsum = functools.partial(
        jnp.einsum, precision=precision_for(dtype), preferred_element_type=jnp.float32
    )
    scores = einsum("bthd,bhcd->bhtc", queries.astype(dtype), kv.keys) * scale
    if position_bias is not None:
        scores += at_offsets(position_bias[:, 0], entries - jnp.arange(queries.shape[1])[:, None])
    scores = jnp.where(entries < length[:, None, None, None], scores, LOWEST)
    mixed = einsum("bhtc,bhcd->bthd", jax.nn.softmax(scores).astype(dtype), kv.values)
    return mixed.reshape(*queries.shape[:2], -1).astype(queries.dtype)
