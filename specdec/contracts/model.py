"""The `Model` contract: scoring a tree of tokens on top of a KV cache."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specdec.contracts.history import History
from specdec.contracts.noise import Noise
from specdec.contracts.sampling import Sampling
from specdec.pytrees import pytree, static

Cache = Any


class TextCodec(Protocol):
    """A tokenizer with its chat template."""

    @property
    def has_chat_template(self) -> bool: ...

    @property
    def vocabulary(self) -> Mapping[str, int]:
        """Every token's id, added tokens included."""

    @property
    def fingerprint(self) -> str:
        """A hex digest of `vocabulary`."""

    @property
    def longest_token(self) -> int:
        """The most characters that one token stands for."""

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """The ids of raw text, with the tokenizer's own BOS unless `special_tokens` is off."""

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of a conversation, ending where the assistant's answer starts."""

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`. Special tokens and unknown ids give none."""


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """What the host knows about a model.

    All instances compare equal, so that as a static field it never causes a compilation. For the
    same reason, traced code must not read it.
    """

    name: str = dataclasses.field(default="model", compare=False)
    tokenizer: TextCodec | None = dataclasses.field(default=None, compare=False)
    eos_ids: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    folder: str | None = dataclasses.field(default=None, compare=False)
    """Where its config and tokenizer lie, if it came from a checkpoint."""


@pytree
class Drawing:
    """How the next tokens are drawn, for a model that makes choices of its own."""

    history: History
    """The text up to the root."""
    sampling: Sampling
    noise: Noise


@pytree
class Nodes:
    """Tokens for a model to score, in the tentative slots from `start` on.

    Only the first `count` tokens of a row are live. The others must leave no trace, and may
    overhang the slots.
    """

    tokens: Int[Array, "B T"]
    positions: Int[Array, "B T"]
    """The committed length plus the depth. May pass the model's context: stay finite there."""
    parents: Int[Array, "B S"]
    """For every tentative slot, earlier ones too: a lower slot, or `ROOT`."""
    start: Int[Array, " B"]
    count: Int[Array, " B"]
    is_chain: bool = static(default=False)
    """A promise that each slot's parent is the slot before it."""
    is_prompt: bool = static(default=False)
    """The tokens are given text, and no token is drawn from their logits."""
    drawing: Drawing | None = None

    @classmethod
    def chain(
        cls, tokens: Int[Array, "B T"], committed: Int[Array, " B"], count: Int[Array, " B"]
    ) -> "Nodes":
        """Text that directly follows the `committed` tokens in the cache."""
        steps = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        start = jnp.zeros_like(count)
        return cls(tokens, committed[:, None] + steps, steps - 1, start, count, is_chain=True)


@pytree
class Scores:
    """A model's answer to `Nodes`. Entries of dead tokens mean nothing."""

    logits: Float[Array, "B T V"]
    taps: tuple[Float[Array, "B T H"], ...] = ()


@pytree
class HeadStart:
    """What a drafter has already done of the target's pass over the root and the proposal."""

    cache: Cache
    """The target's, with the same committed text. Its slots are right for the first `layers`."""
    hidden: Float[Array, "B N+1 H"]
    """The states after those layers."""
    layers: int = static()


class Model(abc.ABC):
    """A next-token predictor with a cache. Subclasses are `@pytree` classes with weights as leaves.

    A cache holds committed text and, after it, a tree of tentative slots.
    """

    info: ModelInfo = ModelInfo()

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """The width of the logits."""

    @property
    def max_context(self) -> int:
        """The longest text, prompt and answer together."""
        return 2**30

    @property
    def exact(self) -> bool:
        """False if the logits only approximate those of the loaded weights."""
        return True

    @property
    def skips_dead_tokens(self) -> bool:
        """Whether a pass costs what its live tokens cost, and not what its shape does."""
        return False

    @abc.abstractmethod
    def init_cache(self, batch: int, capacity: int, slots: int) -> Cache:
        """An empty cache for `capacity` committed tokens and `slots` tentative ones a row."""

    @abc.abstractmethod
    def extend(
        self, cache: Cache, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, Cache]:
        """Scores `nodes` tentatively. Each sees the committed text, its ancestors and itself.

        Tap `i` is the hidden state after `i` layers, before any final norm.
        """

    @abc.abstractmethod
    def commit(
        self, cache: Cache, count: Int[Array, " B"], path: Int[Array, "B D"] | None = None
    ) -> Cache:
        """Appends the slots `path[:count]` to the committed text; by default, the first `count`.

        That frees all tentative slots of the row. A row with `count == 0` keeps them as they are.
        """

    def resume(
        self, begun: HeadStart, nodes: Nodes, taps: tuple[int, ...] = ()
    ) -> tuple[Scores, Cache]:
        """`extend`, which may leave out the work that is already done."""
        return self.extend(begun.cache, nodes, taps)

    def report(self, cache: Cache) -> dict[str, Array]:
        """Arrays with a leading batch axis. A target's join its drafter's in the statistics."""
        return {}


@pytree
class ModelWrapper(Model):
    """A model that changes how another one scores tokens, and leaves everything else to it."""

    model: Model

    @property
    def max_context(self) -> int:
        return self.model.max_context

    @property
    def skips_dead_tokens(self) -> bool:
        return self.model.skips_dead_tokens

    def init_cache(self, batch: int, capacity: int, slots: int) -> Cache:
        return self.model.init_cache(batch, capacity, slots)

    def commit(self, cache: Cache, count: Array, path: Array | None = None) -> Cache:
        return self.model.commit(cache, count, path)
