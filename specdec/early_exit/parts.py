"""Running less than a whole model: half of a layer, or layers that may not be needed."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specdec import ops
from specdec.errors import SpecdecError
from specdec.models import Transformer
from specdec.models.layers import Block, Hidden

_Carry = TypeVar("_Carry")

SUBLAYERS = ("attention", "mlp")


class _PartialBlock(Block):
    """A layer in which only some sublayers add to the residual stream. XLA drops the others."""

    adds: tuple[str, ...] = ()
    fills_cache: bool = False

    @nn.nowrap
    def attend(self, *arrays: Any, **options: Any) -> tuple[Array, ops.KV]:
        mixed, kv = super().attend(*arrays, **options)
        return mixed, kv if self.fills_cache or "attention" in self.adds else arrays[1]

    @nn.nowrap
    def add(self, name: str, x: Array, count: Array, residual: Hidden) -> Hidden:
        is_kept = ("attention" if name == "out" else "mlp") in self.adds
        return super().add(name, x, count, residual) if is_kept else residual


def only(sublayers: Collection[str]) -> Callable[..., Block]:
    """The `kind` for `Transformer.run_layers` that runs these sublayers."""
    if len(sublayers) == len(SUBLAYERS):
        return Block
    return functools.partial(_PartialBlock, adds=tuple(sublayers))


FILLING = functools.partial(_PartialBlock, fills_cache=True)
"""The `kind` that writes its input's keys and values, and leaves the input as it is."""


def when(needed: Bool[Array, ""], work: Callable[[_Carry], _Carry], carry: _Carry) -> _Carry:
    """Does `work` only if it is needed. On the CPU, `lax.cond` would copy the caches."""

    def once(state: tuple[Array, _Carry]) -> tuple[Array, _Carry]:
        # Tied to the flag, so that XLA cannot find any of the work invariant and hoist it.
        flag, carry = lax.optimization_barrier(state)
        return ~flag, work(carry)

    return lax.while_loop(lambda state: state[0], once, (needed, carry))[1]


def reach(marked: Bool[Array, "B T"]) -> Int[Array, " B"]:
    """The fewest leading tokens of each row that include all marked ones."""
    return jnp.where(marked, jnp.arange(marked.shape[1]) + 1, 0).max(1)


def check_transformer(model: object) -> None:
    if not isinstance(model, Transformer):
        raise SpecdecError(
            f"Only a transformer's layers can be skipped, and this is a {type(model).__name__}. "
            "Pass one from specdec.load."
        )
