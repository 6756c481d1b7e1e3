"""A clock that a compiled CPU program can read without calling Python."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from specdec.ops import native


def read_clock(passing: Int[Array, " B"]) -> tuple[Int[Array, " B"], UInt32[Array, " B"]]:
    """`passing`, and the microseconds (which wrap) after it was made and before it is used."""
    shapes = [jax.ShapeDtypeStruct(passing.shape, kind) for kind in (jnp.int32, jnp.uint32)]
    passed, now = native.call("specdec_clock", shapes, [jnp.int32(passing)])
    return passed, now
