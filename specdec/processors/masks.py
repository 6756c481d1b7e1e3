"""A constraint inside the compiled loop, which asks the host for the tokens that it allows."""

import functools
import hashlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specdec.contracts import Processor
from specdec.contracts.processor import Stage
from specdec.ops import host
from specdec.processors.matching import Matcher
from specdec.pytrees import pytree

_FLOOR = -1e30
"""Above a banned token's logit, even after the largest repetition penalty."""
_KEPT_MASKS = 32


class Anchor:
    """An answer so far, which a program continues. Hold it for as long as that may run."""

    def __init__(self, key: bytes, matcher: Matcher, answer: np.ndarray) -> None:
        self.key, self.matcher, self.answer = key, matcher, answer
        # Drafter and verifier ask about the same nodes, and so does each device of a mesh.
        self.allowed = functools.lru_cache(_KEPT_MASKS)(
            lambda more: matcher.allowed(np.append(answer, np.frombuffer(more, np.int32)))
        )


_anchors: weakref.WeakValueDictionary[bytes, Anchor] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def anchor(matcher: Matcher, answer: Sequence[int], row: int) -> Anchor:
    """Its key follows from its content, so it means the same to every host and kept program."""
    tokens = np.array(answer, np.int32)
    content = matcher.compiled.digest + row.to_bytes(4) + tokens.tobytes()
    key = hashlib.sha256(content).digest()[:16]
    with _lock:
        return _anchors.setdefault(key, Anchor(key, matcher, tokens))


def stage(anchors: Sequence[Anchor | None], room: int) -> Stage:
    """The constraints of a batch, with a state that has room for so many more tokens."""
    keys: Any = np.stack([np.frombuffer(x.key if x else bytes(16), np.int32) for x in anchors])
    active: Any = np.array([x is not None for x in anchors])
    return Stage(Mask(keys), active, np.full((len(anchors), room), -1, np.int32))


@host.function
def _allowed(words: np.ndarray, key: np.ndarray, more: np.ndarray) -> None:
    if key.any():
        words[:] = _anchors[key.tobytes()].allowed(more[more >= 0].tobytes())[: len(words)]


@host.function
def _forced(tokens: np.ndarray, key: np.ndarray, more: np.ndarray) -> None:
    tokens[:] = -1
    if key.any():
        found = _anchors[key.tobytes()]
        run = found.matcher.forced(np.append(found.answer, more[more >= 0]))[: len(tokens)]
        tokens[: len(run)] = run


@pytree
class Mask(Processor):
    """Its state is the tokens since its `Anchor`, and then -1. So the host's answers are pure."""

    key: Int[Array, " 4"]
    """The anchor's, or zeros in a row without a constraint."""

    def init(self, prompt: Int[Array, " C"], vocab_size: int) -> Int[Array, " C"]:
        return jnp.full_like(prompt, -1)

    def apply(self, state: Int[Array, " C"], logits: Float[Array, " V"]) -> Float[Array, " V"]:
        words = _allowed(-(-len(logits) // 32), self.key, state)
        bits = (words[:, None] >> jnp.arange(32, dtype=jnp.int32)) & 1
        # The floor lets the constraint win where earlier processors have banned all that it allows.
        return jnp.where(bits.ravel()[: len(logits)], jnp.fmax(logits, _FLOOR), -jnp.inf)

    def advance(self, state: Int[Array, " C"], token: Int[Array, ""]) -> Int[Array, " C"]:
        return self.fold(state, token[None])

    def fold(self, state: Int[Array, " C"], tokens: Int[Array, " T"]) -> Int[Array, " C"]:
        places = (state >= 0).sum() + jnp.cumsum(tokens >= 0) - 1
        return state.at[jnp.where(tokens >= 0, places, len(state))].set(tokens, mode="drop")

    def forced_run(self, state: Int[Array, " C"], length: int) -> Int[Array, " length"]:
        return _forced(length, self.key, state)
